"""Predicts a block from the reconstructed blocks to its left and above it, and from earlier frames."""

from splitwire_common.codecs.bitstream.constants import (
    BACKGROUND,
    HALF_PREVIOUS,
    MAX_COEFFICIENT,
    MAX_INPUT,
    MOSTLY_PREVIOUS,
    PREVIOUS,
    Integers,
)
from splitwire_common.codecs.bitstream.jit import inline, int32, int64, routine
from splitwire_common.codecs.bitstream.tables import PlaneTables

OUTPUT_BITS = 12


@inline
def position_class(block: int, count: int, columns: int) -> int:
    row, column, rows = block // columns, block % columns, count // columns
    return 3 * (0 if row == 0 else 1 + (row == rows - 1)) + (
        0 if column == 0 else 1 + (column == columns - 1)
    )


@inline
def clip_coefficient(value: int) -> int:
    return min(max(value, -MAX_COEFFICIENT), MAX_COEFFICIENT)


@routine
def copy(source: Integers, destination: Integers) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@routine
def narrow(values: Integers, means: Integers, shifts: Integers, inputs: Integers) -> None:
    """A block's leading components in 16 bits, where products are several times cheaper."""
    for component in range(len(shifts)):
        centred = int32(values[component] - means[component]) >> shifts[component]
        inputs[component] = min(max(centred, -MAX_INPUT), MAX_INPUT)


@routine
def _add_product(matrix: Integers, shifts: Integers, inputs: Integers, prediction: Integers) -> None:
    for component in range(len(matrix)):
        total = int32(0)
        for index in range(matrix.shape[1]):
            total = int32(total + matrix[component, index] * inputs[index])
        change = (int64(total) << shifts[component]) >> OUTPUT_BITS
        prediction[component] = clip_coefficient(prediction[component] + change)


@routine
def predict_in_space(
    tables: PlaneTables,
    means: Integers,
    narrowed: Integers,
    block: int,
    columns: int,
    inputs: Integers,
    prediction: Integers,
) -> None:
    copy(means, prediction)
    has_left, has_above = block % columns > 0, block >= columns
    if has_left and has_above:
        copy(narrowed[block - 1], inputs)
        copy(narrowed[block - columns], inputs[narrowed.shape[1] :])
        _add_product(tables.from_both, tables.output_shifts[0], inputs, prediction)
    elif has_left:
        _add_product(tables.from_left, tables.output_shifts[1], narrowed[block - 1], prediction)
    elif has_above:
        _add_product(tables.from_above, tables.output_shifts[2], narrowed[block - columns], prediction)


@routine
def predict_in_time(mode: int, previous: Integers, background: Integers, prediction: Integers) -> None:
    """Turns the spatial prediction into the mode's."""
    if mode == PREVIOUS:
        copy(previous, prediction)
    elif mode == BACKGROUND:
        copy(background, prediction)
    elif mode == MOSTLY_PREVIOUS:
        for index in range(len(prediction)):
            prediction[index] = (7 * previous[index] + prediction[index] + 4) >> 3
    elif mode == HALF_PREVIOUS:
        for index in range(len(prediction)):
            prediction[index] = (5 * previous[index] + 3 * prediction[index] + 4) >> 3
