"""The encoder's choice of levels: the path through the quantiser's states with the least error plus bits."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import (
    BAND,
    CONTEXTS,
    DECISIONS,
    NEXT_STATE,
    POINT_BITS,
    RAW_BITS,
    SET_SIZE,
    STATES,
    Integers,
)
from splitwire_common.codecs.bitstream.jit import inline, routine
from splitwire_common.codecs.bitstream.levels import reconstruction_point, unit_of
from splitwire_common.codecs.bitstream.range_coder import COST_BITS, bit_cost
from splitwire_common.codecs.bitstream.scales import TYPICAL, choose_context, follow, relative_magnitude
from splitwire_common.codecs.bitstream.syntax import end_index, level_index
from splitwire_common.codecs.bitstream.tables import PlaneTables
from splitwire_common.codecs.bitstream.workspace import Trellis, Workspace

# What a 256th of a bit is worth in squared error, which is measured in 64ths of a unit.
LAMBDA = 7

_ONE_BIT = 1 << COST_BITS
_UNREACHABLE = 1 << 60
_MAX_ERROR = 1 << 20
# A block is searched only up to its last coefficient of this size.
_WORTH_A_BAND = 80
# While the path is open, contexts assume that anything below this becomes zero.
_LIKELY_ZERO = 56

# The state that leads to each state, by the parity of the level.
_PREVIOUS_STATE = np.ascontiguousarray(np.argsort(NEXT_STATE, axis=0))


@routine
def price_levels(probabilities: Integers, level_costs: Integers) -> None:
    for kind in range(2):
        for context in range(CONTEXTS):
            for quantiser in range(2):
                first = kind * SET_SIZE + level_index(context, quantiser)
                costs = level_costs[kind, context, quantiser]
                costs[0] = LAMBDA * bit_cost(probabilities, first, np.int64(0))
                so_far = bit_cost(probabilities, first, np.int64(1)) + _ONE_BIT * (1 + RAW_BITS[context])
                for decision in range(1, DECISIONS):
                    costs[decision] = LAMBDA * (
                        so_far + bit_cost(probabilities, first + decision, np.int64(0))
                    )
                    so_far += bit_cost(probabilities, first + decision, np.int64(1))
                costs[DECISIONS] = LAMBDA * (so_far + 3 * _ONE_BIT)


@routine
def measure(target: Integers, prediction: Integers, step: int, distances: Integers) -> int:
    """Fills in the residual's magnitudes, in 64ths of a unit. Returns the cost of leaving it all uncoded."""
    reciprocal = (1 << 44) // unit_of(step)
    total = 0
    for component in range(len(target)):
        distance = (abs(np.int64(target[component]) - prediction[component]) * reciprocal) >> 30
        distances[component] = distance
        total += min(distance, _MAX_ERROR) ** 2
    return total


@inline
def _level_cost(
    costs: Integers, offsets: Integers, context: int, quantiser: int, level: int, distance: int
) -> int:
    error = distance - reconstruction_point(offsets, context, quantiser, level)
    decision = min(((level - 1) >> RAW_BITS[context]) + 1, DECISIONS)
    return int(error * error + costs[context, quantiser, np.uint32(decision)])


@inline
def _best_levels(
    costs: Integers, offsets: Integers, context: int, quantiser: int, distance: int, chosen: Integers
) -> tuple[int, int]:
    """The cost of the best even level and of the best odd one."""
    below = (distance + (quantiser << POINT_BITS)) >> (POINT_BITS + 1)
    odd, even = below | 1, max((below + 1) & -2, 2)
    even_cost = _level_cost(costs, offsets, context, quantiser, even, distance)
    zero_cost = min(distance, _MAX_ERROR) ** 2 + costs[context, quantiser, 0]
    chosen[quantiser, 0] = even if even_cost < zero_cost else 0
    chosen[quantiser, 1] = odd
    return min(even_cost, zero_cost), _level_cost(costs, offsets, context, quantiser, odd, distance)


@routine
def search(
    tables: PlaneTables,
    work: Workspace,
    trellis: Trellis,
    probabilities: Integers,
    kind: int,
    target: Integers,
    block: int,
    step: int,
) -> int:
    """Sets the block's levels and end, and returns their cost."""
    prediction, distances, levels = work.predictions[block], trellis.distances, work.levels[block]
    level_costs, offsets = trellis.level_costs[kind], tables.point_offsets
    tail = measure(target, prediction, step, distances)
    count = len(target)
    limit = count
    while limit and distances[limit - 1] < _WORTH_A_BAND:
        limit -= 1
    limit = min(-(-limit // BAND) * BAND, count)

    costs, following = trellis.costs[0], trellis.costs[1]
    for state in range(STATES):
        costs[state] = _UNREACHABLE if state else 0
    best_cost, best_end, best_state, flags = _UNREACHABLE, 0, 0, 0
    fast = slow = np.int64(TYPICAL)
    for component in range(limit + 1):
        context = np.int64(0)
        if component < count:
            scale = tables.scales[component]
            context = choose_context(tables.scale_weights, scale, step, work.around[component], fast, slow)
        if component % BAND == 0 or component == count:
            ending = flags + tail
            if component < count:
                index = kind * SET_SIZE + end_index(context, component)
                ending += LAMBDA * bit_cost(probabilities, index, np.int64(1))
                flags += LAMBDA * bit_cost(probabilities, index, np.int64(0))
            for state in range(STATES):
                if costs[state] + ending < best_cost:
                    best_cost, best_end, best_state = costs[state] + ending, component, state
            if component == limit:
                break
        distance, chosen = distances[component], trellis.candidates[component]
        tail -= min(distance, _MAX_ERROR) ** 2
        branches = (
            _best_levels(level_costs, offsets, context, np.int64(0), distance, chosen),
            _best_levels(level_costs, offsets, context, np.int64(1), distance, chosen),
        )
        for state in range(STATES):
            by_even, by_odd = _PREVIOUS_STATE[state, 0], _PREVIOUS_STATE[state, 1]
            even_cost = costs[by_even] + branches[by_even & 1][0]
            odd_cost = costs[by_odd] + branches[by_odd & 1][1]
            following[state] = min(even_cost, odd_cost)
            trellis.choices[component, state] = odd_cost < even_cost
        costs, following = following, costs
        residual = (np.int64(target[component]) - prediction[component]) * (distance >= _LIKELY_ZERO)
        fast, slow = follow(fast, slow, relative_magnitude(residual, scale))

    state = best_state
    for component in range(best_end - 1, -1, -1):
        parity = trellis.choices[component, state]
        state = _PREVIOUS_STATE[state, parity]
        level = trellis.candidates[component, state & 1, parity]
        levels[component] = -level if target[component] < prediction[component] else level
    work.ends[block] = best_end
    return best_cost
