"""Feature maps: their sizes, their cells, and the outputs that belong to each."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field, PositiveInt

from splitwire_common.errors import SpecError
from splitwire_common.heads.base import choose_output, grid_cells
from splitwire_common.tensors import Array, TensorSpec

Strides: TypeAlias = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]

_USUAL_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


def map_size(input_size: tuple[int, int], stride: int) -> tuple[int, int]:
    """Columns and rows."""
    return -(-input_size[0] // stride), -(-input_size[1] // stride)


def cell_count(input_size: tuple[int, int], strides: Sequence[int]) -> int:
    return sum(columns * rows for columns, rows in (map_size(input_size, stride) for stride in strides))


def usual_cell_counts(input_size: tuple[int, int], per_cell: int = 1) -> list[int]:
    """How many rows the YOLO families give. It tells their layouts apart."""
    return [per_cell * cell_count(input_size, strides) for strides in _USUAL_PYRAMIDS]


def pyramid(input_size: tuple[int, int], strides: Sequence[int]) -> tuple[Array, Array]:
    """For the cells of all maps in turn: column and row (N x 2), and stride (N x 1)."""
    grids = [grid_cells(input_size, stride) for stride in strides]
    return np.concatenate(grids), np.repeat(np.array(strides, np.float32), list(map(len, grids)))[:, None]


def require_one_each(key: str, values: Sequence[object] | None, count: int, of: str = "strides") -> None:
    if values is not None and len(values) != count:
        raise SpecError(f"head.{key} has {len(values)} entries; give one for each of the {count} {of}")


def output_for_stride(
    outputs: Sequence[TensorSpec],
    names: Sequence[str] | None,
    level: int,
    stride: int,
    *,
    key: str,
    word: str,
    wanted: str,
    fits: Callable[[TensorSpec], bool],
) -> TensorSpec:
    """By the spec's `names`, or else by shape. Among equal shapes, a name like "WORD_stride8" decides."""
    name = names[level] if names else None
    usual = [o for o in outputs if fits(o) and re.search(rf"{word}.*stride_?{stride}(?!\d)", o.name)]
    if name is None and len(usual) == 1:
        return usual[0]
    return choose_output(outputs, name, key, f"{wanted} (for stride {stride})", fits)
