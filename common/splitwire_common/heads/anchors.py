"""SSD's anchors, and the decoding of offsets from anchors."""

import math
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from splitwire_common.errors import SpecError
from splitwire_common.heads.base import bounded_exp, corners, grid_cells
from splitwire_common.heads.grids import Strides, map_size, require_one_each
from splitwire_common.schema import Record
from splitwire_common.spec import Size
from splitwire_common.tensors import Array


def _as_nested(value: Any) -> Any:
    return [value] if isinstance(value, list | tuple) and value and np.isscalar(value[0]) else value


Numbers: TypeAlias = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


class AnchorOptions(Record):
    feature_maps: Annotated[tuple[Size, ...], Field(min_length=1)] | None = None
    strides: Strides | None = None
    sizes: tuple[Numbers, ...] | None = None
    units: Literal["fractions", "pixels"] = "fractions"
    # Width over height. One list serves all maps.
    ratios: Annotated[tuple[Numbers, ...], BeforeValidator(_as_nested)] = ((1.0,),)
    order: Literal["sizes-first", "ratios-first", "all"] = "sizes-first"
    offset: float = 0.5
    clip: bool | Literal["corners"] = False


def make_anchors(options: AnchorOptions, input_size: tuple[int, int]) -> Array:
    """N x 4: centre and size in pixels. Map by map, row by row, then the anchors of one cell."""
    maps = options.feature_maps or [map_size(input_size, stride) for stride in options.strides or ()]
    if not maps or options.sizes is None:
        raise SpecError("anchors need head.sizes, and head.feature_maps or head.strides")
    ratios = options.ratios * len(maps) if len(options.ratios) == 1 else options.ratios
    for key, values in (("strides", options.strides), ("sizes", options.sizes), ("ratios", ratios)):
        require_one_each(key, values, len(maps), "feature maps")
    if options.units == "fractions" and (largest := max(map(max, options.sizes))) > 4:
        raise SpecError(f'an anchor of {largest:g} is no fraction of the input; set head.units = "pixels"')
    extent = np.array(input_size, np.float64)
    levels = []
    for level, size in enumerate(maps):
        step = options.strides[level] if options.strides else extent / size
        centers = (grid_cells(size, 1) + options.offset) * step
        shapes = _cell_shapes(options.sizes[level], ratios[level], options.order)
        shapes = shapes * extent if options.units == "fractions" else shapes
        levels.append(np.hstack([centers.repeat(len(shapes), axis=0), np.tile(shapes, (len(centers), 1))]))
    anchors, limit = np.concatenate(levels), np.tile(extent, 2)
    if options.clip == "corners":
        box = np.clip(corners(anchors[:, :2], anchors[:, 2:]), 0, limit)
        anchors = np.hstack([(box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]])
    elif options.clip:
        anchors = np.clip(anchors, 0, limit)
    return np.asarray(anchors, np.float32)


def decode_boxes(offsets: Array, anchors: Array) -> Array:
    """Offsets are N x 4, already scaled by any variances."""
    sizes = anchors[:, 2:]
    return corners(anchors[:, :2] + offsets[:, :2] * sizes, bounded_exp(offsets[:, 2:]) * sizes)


def decode_points(offsets: Array, anchors: Array) -> Array:
    """From N x 2K offsets to N x K x 2 points."""
    pairs = offsets.reshape(len(offsets), offsets.shape[1] // 2, 2)
    points: Array = anchors[:, None, :2] + pairs * anchors[:, None, 2:]
    return points


def _cell_shapes(sizes: Numbers, ratios: Numbers, order: str) -> Array:
    if order == "all":
        pairs = [(size, ratio) for size in sizes for ratio in ratios]
    elif order == "sizes-first":
        pairs = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    else:
        pairs = [(sizes[0], ratio) for ratio in ratios] + [(size, ratios[0]) for size in sizes[1:]]
    return np.array([(size * math.sqrt(ratio), size / math.sqrt(ratio)) for size, ratio in pairs])
