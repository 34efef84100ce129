"""The walk over a plane's blocks, which the encoder and the decoder share."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import (
    BACKGROUND,
    COARSENESS_AT,
    INTRA,
    MAX_COARSENESS,
    MODE_AT,
    MODES,
    PREVIOUS,
    SET_SIZE,
    SKIP,
    Integers,
)
from splitwire_common.codecs.bitstream.estimates import rough_cost
from splitwire_common.codecs.bitstream.history import PlaneState
from splitwire_common.codecs.bitstream.jit import kernel, routine
from splitwire_common.codecs.bitstream.levels import code_levels
from splitwire_common.codecs.bitstream.plane import Blocks
from splitwire_common.codecs.bitstream.prediction import add_spatial_prediction, narrow, position_class
from splitwire_common.codecs.bitstream.range_coder import DECODING, RangeCoder
from splitwire_common.codecs.bitstream.scales import neighbours, smooth, weigh_neighbours
from splitwire_common.codecs.bitstream.syntax import code_coarseness, code_mode
from splitwire_common.codecs.bitstream.tables import PlaneTables
from splitwire_common.codecs.bitstream.trellis import LAMBDA, measure, price_levels, search
from splitwire_common.codecs.bitstream.workspace import Trellis, Workspace

# A block that was skipped this often in a row is taken for background.
_SETTLED = 4
_SKIP_BONUS = 4 * 256 * LAMBDA


@routine
def _copy(source: Integers, destination: Integers) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@kernel
def code_plane(
    coder: RangeCoder,
    tables: PlaneTables,
    state: PlaneState,
    work: Workspace,
    trellis: Trellis,
    source: Blocks,
    columns: int,
    step_index: int,
    predicted: bool,
) -> None:
    """Turns `state` from the previous frame's into this one's. The decoder ignores `source` and `trellis`."""
    encoding = not coder.registers[DECODING]
    count = len(state.values)
    if encoding:
        price_levels(state.probabilities, trellis.level_costs)
    for block in range(count):
        means = tables.means[position_class(block // columns, block % columns, count // columns, columns)]
        values, prediction, target = state.values[block], work.predictions[block], source.values[block]
        left, above, _, _ = neighbours(block, columns, block)
        mode, coarseness = np.int64(INTRA), np.int64(source.coarseness[block])
        if encoding:
            step = step_index + 4 * coarseness
            _copy(means, prediction)
            add_spatial_prediction(tables, work.narrowed, block, columns, work.inputs, prediction)
            if predicted:
                least = rough_cost(target, prediction, step)
                cost = rough_cost(target, values, step)
                if cost <= least:
                    mode, least = PREVIOUS, cost
                    _copy(values, prediction)
                if rough_cost(target, state.background[block], step) < least:
                    mode = BACKGROUND
                    _copy(state.background[block], prediction)
            weigh_neighbours(tables, work.magnitudes, work.smoothed, block, columns, step, work.around)
            cost = search(tables, work, trellis, state.probabilities, int(mode != INTRA), target, block, step)
            if predicted and measure(target, values, step, trellis.distances) <= cost + _SKIP_BONUS:
                mode = SKIP
        if predicted:
            moving = (work.modes[left] != SKIP) + (work.modes[above] != SKIP)
            first = MODE_AT + (2 * moving + (state.rest[block] > 0)) * MODES
            mode = code_mode(coder, state.probabilities, first, mode)
        work.modes[block] = mode
        if mode == SKIP:
            state.rest[block] = min(state.rest[block] + 1, _SETTLED)
        else:
            if predicted:
                guess = np.int64(state.coarseness[block])
                first = SET_SIZE + COARSENESS_AT + 2 * guess * 2 * MAX_COARSENESS
            else:
                total = np.int64(state.coarseness[left] + state.coarseness[above])
                differ = abs(state.coarseness[left] - state.coarseness[above]) > 1
                guess, first = total >> 1, COARSENESS_AT + (2 * total + differ) * MAX_COARSENESS
            coarseness = code_coarseness(coder, state.probabilities, first, guess, coarseness)
            state.coarseness[block] = coarseness
            step = step_index + 4 * coarseness
            if not encoding:
                if mode == INTRA:
                    _copy(means, prediction)
                    add_spatial_prediction(tables, work.narrowed, block, columns, work.inputs, prediction)
                else:
                    _copy(values if mode == PREVIOUS else state.background[block], prediction)
                weigh_neighbours(tables, work.magnitudes, work.smoothed, block, columns, step, work.around)
            if state.rest[block] == _SETTLED:
                _copy(values, state.background[block])
            state.rest[block] = 0
            _copy(prediction, values)
            code_levels(
                coder, state.probabilities[(mode != INTRA) * SET_SIZE :], tables, work, block, step, values
            )
            smooth(work.magnitudes[block], work.smoothed[block])
        narrow(values, means, tables.input_shifts, work.narrowed[block])
