"""Geometry of boxes in shares of the picture, which hold when its resolution changes."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from splitwire_common.tensors import Array

# x1, y1, x2, y2.
Box: TypeAlias = tuple[float, float, float, float]

_TINY = 1e-9


def area(box: Box) -> float:
    return max((box[2] - box[0]) * (box[3] - box[1]), _TINY)


def shared_area(a: Box, b: Box) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def iou(a: Box, b: Box) -> float:
    shared = shared_area(a, b)
    return shared / (area(a) + area(b) - shared)


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def blend(a: Box, b: Box, share: float) -> Box:
    x1, y1, x2, y2 = (old + share * (new - old) for old, new in zip(a, b, strict=True))
    return x1, y1, x2, y2


def ious(rows: Sequence[Box], columns: Sequence[Box]) -> Array:
    a, b = _as_grid(rows, columns)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    result: Array = shared / np.maximum(areas - shared, _TINY)
    return result


def distances(rows: Sequence[Box], columns: Sequence[Box], aspect: float) -> Array:
    """Between centres, in lengths of the larger box. Infinite where one is over twice the other's length."""
    a, b = (boxes * (aspect, 1, aspect, 1) for boxes in _as_grid(rows, columns))
    length_a, length_b = ((boxes[..., 2:] - boxes[..., :2]).max(-1) for boxes in (a, b))
    longer = np.maximum(np.maximum(length_a, length_b), _TINY)
    apart = np.linalg.norm(a[..., 2:] + a[..., :2] - b[..., 2:] - b[..., :2], axis=-1) / 2
    return np.where(2 * np.minimum(length_a, length_b) >= longer, apart / longer, np.inf)


def _as_grid(rows: Sequence[Box], columns: Sequence[Box]) -> tuple[Array, Array]:
    return np.array(rows, float).reshape(-1, 1, 4), np.array(columns, float).reshape(1, -1, 4)
