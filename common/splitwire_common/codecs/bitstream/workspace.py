"""The arrays in which one plane of one frame is coded."""

from typing import NamedTuple

import numpy as np

from splitwire_common.codecs.bitstream.constants import CONTEXTS, DECISIONS, STATES, Integers
from splitwire_common.codecs.bitstream.scales import TYPICAL
from splitwire_common.codecs.bitstream.tables import PlaneTables


class Workspace(NamedTuple):
    # By block. The last row of the first two stands for the first block's missing neighbours.
    magnitudes: Integers
    smoothed: Integers
    narrowed: Integers
    levels: Integers
    # Twice the context, plus the quantiser.
    contexts: Integers
    predictions: Integers
    ends: Integers
    modes: Integers
    # For the current block.
    inputs: Integers
    around: Integers


class Trellis(NamedTuple):
    """The encoder's scratch space."""

    # By set of probabilities, context, quantiser and decision.
    level_costs: Integers
    distances: Integers
    costs: Integers
    candidates: Integers
    choices: Integers


def make_workspace(tables: PlaneTables, blocks: int) -> Workspace:
    components, leading = len(tables.scales), len(tables.input_shifts)
    magnitudes, smoothed = np.zeros((2, blocks + 1, components), np.int32)
    magnitudes[-1] = smoothed[-1] = TYPICAL
    return Workspace(
        magnitudes,
        smoothed,
        narrowed=np.empty((blocks, leading), np.int16),
        levels=np.empty((blocks, components), np.int32),
        contexts=np.empty((blocks, components), np.uint8),
        predictions=np.empty((blocks, components), np.int32),
        ends=np.zeros(blocks, np.int32),
        modes=np.zeros(blocks, np.int32),
        inputs=np.empty(2 * leading, np.int16),
        around=np.empty(components, np.int64),
    )


def make_trellis(components: int) -> Trellis:
    return Trellis(
        level_costs=np.empty((2, CONTEXTS, 2, DECISIONS + 1), np.int32),
        distances=np.empty(components, np.int64),
        costs=np.empty((2, STATES), np.int64),
        candidates=np.empty((components, 2, 2), np.int32),
        choices=np.empty((components, STATES), np.uint8),
    )
