"""Codes one block's levels, and reconstructs its coefficients from them."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import BAND, LADDER, NEXT_STATE, POINT_BITS, Integers
from splitwire_common.codecs.bitstream.jit import inline, routine
from splitwire_common.codecs.bitstream.prediction import clip_coefficient
from splitwire_common.codecs.bitstream.range_coder import RangeCoder, code_bit, code_raw_bit
from splitwire_common.codecs.bitstream.scales import TYPICAL, choose_context, follow, relative_magnitude
from splitwire_common.codecs.bitstream.syntax import code_magnitude, end_index, level_index
from splitwire_common.codecs.bitstream.tables import PlaneTables
from splitwire_common.codecs.bitstream.workspace import Workspace

_PRODUCT_BITS = POINT_BITS + 8


@inline
def unit_of(step: int) -> int:
    """In 256ths. Each quantiser's points are two units apart; together they err as one of 1.6 units would."""
    return int(LADDER[step] * 5 >> 3)


@inline
def reconstruction_point(offsets: Integers, context: int, quantiser: int, level: int) -> int:
    """Of a positive level, in 64ths of a unit."""
    return int(((2 * level - quantiser) << POINT_BITS) + offsets[context, quantiser, int(level > 1)])


@routine
def code_levels(
    coder: RangeCoder,
    probabilities: Integers,
    tables: PlaneTables,
    work: Workspace,
    block: int,
    step: int,
    values: Integers,
) -> None:
    """`values` holds the prediction, and gets the reconstruction."""
    levels, magnitudes, contexts = work.levels[block], work.magnitudes[block], work.contexts[block]
    unit = unit_of(step)
    # Beyond any real residual. It keeps a damaged level from overflowing.
    max_level = (1 << 33) // unit + 2
    end = work.ends[block]
    fast = slow = np.int64(TYPICAL)
    state = 0
    for component in range(len(values)):
        scale = tables.scales[component]
        context = choose_context(tables.scale_weights, scale, step, work.around[component], fast, slow)
        if component % BAND == 0 and code_bit(
            coder, probabilities, end_index(context, component), int(component == end)
        ):
            break
        quantiser = state & 1
        contexts[component] = 2 * context + quantiser
        wanted = np.int64(levels[component])
        level = magnitude = 0
        if code_bit(coder, probabilities, level_index(context, quantiser), int(wanted != 0)):
            level = code_magnitude(coder, probabilities, context, quantiser, abs(wanted))
            point = reconstruction_point(tables.point_offsets, context, quantiser, min(level, max_level))
            residual = min((point * unit + (1 << _PRODUCT_BITS - 1)) >> _PRODUCT_BITS, 1 << 26)
            negative = code_raw_bit(coder, int(wanted < 0))
            values[component] = clip_coefficient(values[component] + residual * (1 - 2 * negative))
            magnitude = magnitudes[component] = relative_magnitude(residual, scale)
        state = NEXT_STATE[state, level & 1]
        fast, slow = follow(fast, slow, magnitude)
