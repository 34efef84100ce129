"""The numbers that define the format. A change to any of them needs a new VERSION."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[Any]

VERSION = 1

MAX_COEFFICIENT = 2**24
MAX_COARSENESS = 15

# A block may end before any band of this many components.
BAND = 16

# Ways to predict a block.
INTRA, SKIP, PREVIOUS, BACKGROUND = range(4)
MODES = 4

# 256 * 2 ** (i / 8). Scales and steps are indices into this ladder, in eighths of an octave.
LADDER = np.array(
    [mantissa << octave for octave in range(26) for mantissa in (256, 279, 304, 332, 362, 395, 431, 470)],
    np.int64,
)

# The next state of the dependent quantiser, by state and parity of the level. Odd states use quantiser 1.
NEXT_STATE = np.array([[0, 2], [7, 5], [1, 3], [6, 4], [2, 0], [5, 7], [3, 1], [4, 6]], np.int64)
STATES = len(NEXT_STATE)
# Reconstruction points are in 64ths of a unit.
POINT_BITS = 6

# Expected magnitudes fall into contexts, three to an octave. The one at UNIT_CONTEXT is one unit.
CONTEXTS = 56
UNIT_CONTEXT = 24
# Components fall into classes by their scale in units, two to an octave.
CLASSES = 24
UNIT_CLASS = 12
FEATURES = 6

# A level has this many adaptive decisions, the first for zero. The rest of it is escaped.
DECISIONS = 14
# How many low bits of a level are sent raw, by context.
RAW_BITS = np.maximum((np.arange(CONTEXTS, dtype=np.int64) - UNIT_CONTEXT - 5) // 3, 0)

# Where each syntax element starts among the adaptive probabilities. Predicted blocks have a second set.
END_BANDS = 4
LEVEL_AT = 0
END_AT = LEVEL_AT + CONTEXTS * 2 * DECISIONS
COARSENESS_AT = END_AT + CONTEXTS * END_BANDS
SET_SIZE = COARSENESS_AT + (2 * MAX_COARSENESS + 1) * 2 * MAX_COARSENESS
MODE_AT = 2 * SET_SIZE
PROBABILITIES = MODE_AT + 3 * 2 * MODES * MODES

# Probabilities are in 65536ths. They stay this far from certainty, which bounds the cost of a surprise.
MIN_PROBABILITY = 32
MAX_EXPERIENCE = 255

# Limits on the inputs of the spatial prediction, with which its sums fit 32 bits.
MAX_LEADING = 512
MAX_INPUT = 8191
