"""Codes one block's levels, and reconstructs its coefficients from them."""

from splitwire_common.codecs.bitstream.constants import BAND, NEXT_STATE, POINT_BITS, UNIT_BITS, Integers
from splitwire_common.codecs.bitstream.jit import inline, int64, routine, unsigned
from splitwire_common.codecs.bitstream.prediction import clip_coefficient
from splitwire_common.codecs.bitstream.range_coder import RangeCoder, code_bit, code_raw_bit
from splitwire_common.codecs.bitstream.scales import (
    context_of,
    correction_of,
    estimate_band,
    follow,
    nothing_recent,
)
from splitwire_common.codecs.bitstream.syntax import code_magnitude, end_index, level_index
from splitwire_common.codecs.bitstream.tables import PlaneTables
from splitwire_common.codecs.bitstream.workspace import Workspace

_PRODUCT_BITS = POINT_BITS + UNIT_BITS


@inline
def reconstruction_point(offsets: Integers, context: int, quantiser: int, level: int) -> int:
    """Of a positive level, in 64ths of a unit."""
    offset: int = offsets[unsigned(4 * context + 2 * quantiser + (level > 1))]
    return ((2 * level - quantiser) << POINT_BITS) + offset


@routine
def code_levels(
    coder: RangeCoder,
    probabilities: Integers,
    tables: PlaneTables,
    work: Workspace,
    block: int,
    unit: int,
    values: Integers,
) -> None:
    """`values` holds the prediction, and gets the reconstruction."""
    levels, contexts, end = work.levels[block], work.contexts[block], work.ends[block]
    # Beyond any real residual. It keeps a damaged level from overflowing.
    max_level = (1 << 33) // unit + 2
    recent, state = nothing_recent(), 0
    for band in range(len(tables.band_scales)):
        estimate = estimate_band(tables.scale_weights[band], work.features[block, band], recent, unit)
        estimate += correction_of(work.corrections[block], band)
        may_end = band == 0 or recent.last > 0
        if may_end and code_bit(coder, probabilities, end_index(band, estimate), int(band == end)):
            break
        units = 0
        for component in range(unsigned(band * BAND), unsigned(min((band + 1) * BAND, len(values)))):
            context, quantiser = context_of(estimate + tables.scale_offsets[component]), state & 1
            contexts[component] = 2 * context + quantiser
            wanted, level = int64(levels[component]), 0
            if code_bit(coder, probabilities, level_index(context, quantiser), int(wanted != 0)):
                level = min(code_magnitude(coder, probabilities, context, quantiser, abs(wanted)), max_level)
                point = reconstruction_point(tables.point_offsets, context, quantiser, level)
                residual = (point * unit + (1 << _PRODUCT_BITS - 1)) >> _PRODUCT_BITS
                sign = 1 - 2 * code_raw_bit(coder, int(wanted < 0))
                values[component] = clip_coefficient(values[component] + sign * residual)
                units += 2 * level - quantiser
            state = NEXT_STATE[unsigned(state), level & 1]
        work.activities[block, band] = units * unit
        recent = follow(recent, units * unit)
