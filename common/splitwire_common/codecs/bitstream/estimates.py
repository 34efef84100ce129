"""Cheap guesses at what coding would cost, for the encoder's choices in video."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import Integers
from splitwire_common.codecs.bitstream.jit import kernel, routine
from splitwire_common.codecs.bitstream.levels import unit_of
from splitwire_common.codecs.bitstream.plane import Blocks

# By the residual in quarters of a unit: its square while that is small, and its logarithm beyond.
_COSTS = np.array([((16 + size * size) ** 16).bit_length() - 65 for size in range(1024)], np.int32)


@routine
def rough_cost(target: Integers, prediction: Integers, step: int) -> int:
    reciprocal = (1 << 40) // unit_of(step)
    total = 0
    for component in range(len(target)):
        size = (abs(np.int64(target[component]) - prediction[component]) * reciprocal) >> 30
        total += _COSTS[np.uint32(min(size, len(_COSTS) - 1))]
    return total


@kernel
def prediction_gain(
    source: Blocks, previous: Integers, means: Integers, columns: int, step_index: int
) -> int:
    """Negative if the previous frame is a worse guide to this one than its own blocks are to each other."""
    gain = 0
    for block in range(len(previous)):
        target, step = source.values[block], step_index + 4 * source.coarseness[block]
        alone = rough_cost(target, means, step)
        if block:
            beside = block - 1 if block % columns else block - columns
            alone = min(alone, rough_cost(target, source.values[beside], step))
        gain += alone - rough_cost(target, previous[block], step)
    return gain
