"""The arrays in which one plane of one frame is coded."""

from typing import NamedTuple

import numpy as np

from splitwire_common.codecs.bitstream.constants import (
    CONTEXTS,
    DECISIONS,
    FEATURES,
    NO_CORRECTION,
    STATES,
    Integers,
)
from splitwire_common.codecs.bitstream.tables import PlaneTables


class Workspace(NamedTuple):
    # By block. The fitting of tables learns from these.
    activities: Integers
    features: Integers
    narrowed: Integers
    levels: Integers
    contexts: Integers
    ends: Integers
    modes: Integers
    corrections: Integers
    # For the current block.
    prediction: Integers
    inputs: Integers


class Trellis(NamedTuple):
    """The encoder's scratch space."""

    # By set of probabilities, then as the probabilities of levels are laid out.
    level_costs: Integers
    path_costs: Integers
    # By component.
    trial: Integers
    distances: Integers
    candidates: Integers
    parities: Integers


def make_workspace(tables: PlaneTables, blocks: int) -> Workspace:
    components, leading, bands = len(tables.scale_offsets), len(tables.input_shifts), len(tables.band_scales)
    return Workspace(
        # A spare row for the neighbours' sums, and a spare band of zeros.
        activities=np.zeros((blocks + 1, bands + 1), np.int64),
        features=np.empty((blocks, bands, FEATURES), np.int16),
        narrowed=np.empty((blocks, leading), np.int16),
        levels=np.empty((blocks, components), np.int32),
        contexts=np.empty((blocks, components), np.uint8),
        ends=np.zeros(blocks, np.int32),
        modes=np.zeros(blocks, np.int32),
        corrections=np.full(blocks, NO_CORRECTION, np.int32),
        prediction=np.empty(components, np.int32),
        inputs=np.empty(2 * leading, np.int16),
    )


def make_trellis(components: int) -> Trellis:
    return Trellis(
        level_costs=np.empty((2, CONTEXTS * 2 * DECISIONS), np.int32),
        path_costs=np.empty(STATES, np.int32),
        trial=np.empty(components, np.int32),
        distances=np.empty(components, np.uint32),
        candidates=np.empty((components, 4), np.int32),
        parities=np.empty(components, np.int64),
    )
