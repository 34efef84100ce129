"""Predicts a block from the reconstructed blocks to its left and above it."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import MAX_COEFFICIENT, MAX_INPUT, Integers
from splitwire_common.codecs.bitstream.jit import inline, routine
from splitwire_common.codecs.bitstream.tables import PlaneTables

OUTPUT_BITS = 12


@inline
def position_class(row: int, column: int, rows: int, columns: int) -> int:
    return 3 * (0 if row == 0 else 1 + (row == rows - 1)) + (
        0 if column == 0 else 1 + (column == columns - 1)
    )


@inline
def clip_coefficient(value: int) -> int:
    return min(max(value, -MAX_COEFFICIENT), MAX_COEFFICIENT)


@routine
def narrow(values: Integers, means: Integers, shifts: Integers, inputs: Integers) -> None:
    """A block's leading components in 16 bits, where products are several times cheaper."""
    for component in range(len(shifts)):
        centred = np.int32(values[component] - means[component]) >> shifts[component]
        inputs[component] = min(max(centred, -MAX_INPUT), MAX_INPUT)


@routine
def _add_product(matrix: Integers, shifts: Integers, inputs: Integers, prediction: Integers) -> None:
    for component in range(len(matrix)):
        total = np.int32(0)
        for index in range(matrix.shape[1]):
            total = np.int32(total + matrix[component, index] * inputs[index])
        change = (np.int64(total) << shifts[component]) >> OUTPUT_BITS
        prediction[component] = clip_coefficient(prediction[component] + change)


@routine
def add_spatial_prediction(
    tables: PlaneTables, narrowed: Integers, block: int, columns: int, inputs: Integers, prediction: Integers
) -> None:
    has_left, has_above = block % columns > 0, block >= columns
    leading = narrowed.shape[1]
    if has_left and has_above:
        left, above, second_half = narrowed[block - 1], narrowed[block - columns], inputs[leading:]
        for index in range(leading):
            inputs[index] = left[index]
            second_half[index] = above[index]
        _add_product(tables.from_both, tables.output_shifts[0], inputs, prediction)
    elif has_left:
        _add_product(tables.from_left, tables.output_shifts[1], narrowed[block - 1], prediction)
    elif has_above:
        _add_product(tables.from_above, tables.output_shifts[2], narrowed[block - columns], prediction)
