"""Estimates the magnitude of the next level from those already coded, which chooses its context."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import (
    CLASSES,
    CONTEXTS,
    LADDER,
    UNIT_CLASS,
    UNIT_CONTEXT,
    Integers,
)
from splitwire_common.codecs.bitstream.jit import inline, routine
from splitwire_common.codecs.bitstream.tables import PlaneTables

# Magnitudes are relative to their component's scale, in 1024ths.
TYPICAL = 1024
MAX_MAGNITUDE = 2**15 - 1
WEIGHT_BITS = 12
FAST_BITS, SLOW_BITS = 3, 5
WINDOW = 8

_RECIPROCALS = 2**42 // LADDER
_LOGS = np.array([(max(value, 1) ** 8).bit_length() - 1 for value in range(8192)], np.int8)


@inline
def relative_magnitude(residual: int, scale: int) -> int:
    return int(min((abs(residual) * _RECIPROCALS[scale]) >> 24, MAX_MAGNITUDE))


@inline
def scale_class(scale: int, step: int) -> int:
    return min(max(((scale - step) >> 2) + UNIT_CLASS, 0), CLASSES - 1)


@routine
def smooth(magnitudes: Integers, smoothed: Integers) -> None:
    count = len(magnitudes)
    total = 0
    for component in range(-WINDOW, WINDOW):
        total += magnitudes[min(max(component, 0), count - 1)]
    for component in range(count):
        total += magnitudes[min(component + WINDOW, count - 1)]
        smoothed[component] = total >> 4
        total -= magnitudes[max(component - WINDOW, 0)]


@inline
def neighbours(block: int, columns: int, outside: int) -> tuple[int, int, int, int]:
    """Left, above, above left and above right. One that exists stands in for one that does not."""
    column = block % columns
    if block < columns:
        left = block - 1 if column else outside
        return left, left, left, left
    above = block - columns
    above_right = above + 1 if column + 1 < columns else above
    if column == 0:
        return above, above, above_right, above_right
    return block - 1, above, above - 1, above_right


@routine
def weigh_neighbours(
    tables: PlaneTables,
    magnitudes: Integers,
    smoothed: Integers,
    block: int,
    columns: int,
    step: int,
    around: Integers,
) -> None:
    left, above, above_left, above_right = neighbours(block, columns, len(magnitudes) - 1)
    weights = tables.scale_weights
    for component in range(len(around)):
        kind = scale_class(tables.scales[component], step)
        around[component] = (
            weights[kind, 0] * TYPICAL
            + weights[kind, 1] * (magnitudes[left, component] + magnitudes[above, component])
            + weights[kind, 2] * (magnitudes[above_left, component] + magnitudes[above_right, component])
            + weights[kind, 3] * (smoothed[left, component] + smoothed[above, component])
        )


@inline
def choose_context(weights: Integers, scale: int, step: int, around: int, fast: int, slow: int) -> int:
    kind = np.uint32(scale_class(scale, step))
    estimate = (around + weights[kind, 4] * fast + weights[kind, 5] * slow) >> (WEIGHT_BITS + 1)
    eighths = _LOGS[min(max(estimate, 0), len(_LOGS) - 1)] - 72 + scale - step
    return int(min(max(((3 * eighths) >> 3) + UNIT_CONTEXT, 0), CONTEXTS - 1))


@inline
def follow(fast: int, slow: int, magnitude: int) -> tuple[int, int]:
    return fast + ((magnitude - fast) >> FAST_BITS), slow + ((magnitude - slow) >> SLOW_BITS)
