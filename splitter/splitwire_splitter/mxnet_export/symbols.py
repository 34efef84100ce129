"""The MXNet graph while it is being built: immutable nodes that know their type and shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from splitwire_cloud.mxnet_symbol import VARIABLE
from splitwire_common.tensors import Array

Shape: TypeAlias = tuple[int, ...]


class UnsupportedError(Exception):
    """A node has no exact MXNet form. The message says why."""


@dataclass(frozen=True, eq=False)
class Sym:
    """An operator's first output, an input, or a constant. What no output needs is never written."""

    op: str
    # For one frame. MXNet has no scalars, so there () stands for (1,).
    shape: Shape
    dtype: str
    # Whether axis 0 grows with the number of frames.
    batched: bool = False
    inputs: tuple["Sym", ...] = field(default=(), repr=False)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    data: Array | None = None
    name: str = "constant"
    # Which output of its inputs it reads. Only native operators have more than one in use.
    read_output: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has only one."""
        return None if self.data is None or self.data.size != 1 else self.data.item()


def constant(data: Any, dtype: str, name: str = "constant") -> Sym:
    array = np.asarray(data, dtype)
    return Sym(VARIABLE, array.shape, dtype, data=array, name=name)


def apply(op: str, *inputs: Sym, to_shape: Shape | None = None, to_dtype: str = "", **attrs: Any) -> Sym:
    """An operator whose result is like its first input, unless `to_shape` or `to_dtype` say otherwise."""
    shape = inputs[0].shape if to_shape is None else to_shape
    return Sym(op, shape, to_dtype or inputs[0].dtype, any(x.batched for x in inputs), inputs, attrs)


def weight(x: Sym) -> Sym:
    """A variable of its own for a layer's parameter, because oneDNN rearranges those in place."""
    if x.data is None:
        raise UnsupportedError("its weights are computed, and MXNet would keep those of the first frame")
    return replace(x)


def cast(x: Sym, dtype: str) -> Sym:
    if x.dtype == dtype:
        return x
    if x.data is not None:
        return constant(x.data.astype(dtype), dtype, x.name)
    return apply("Cast", x, to_dtype=dtype, dtype=dtype)


def require_dtype(x: Sym, *dtypes: str) -> Sym:
    if x.dtype not in dtypes:
        raise UnsupportedError(f"MXNet cannot compute it exactly on {x.dtype}")
    return x


def require_float(x: Sym) -> Sym:
    return require_dtype(x, "float32", "float64")


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
