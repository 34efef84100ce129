"""Bounds the memory that a symbol's constants take. A node of a hundred bytes can ask for gigabytes."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from splitwire_common.limits import MIB
from splitwire_splitter.importers.mxnet.attributes import InvalidNodeError

_BASE_BYTES = 640 * MIB
# A weight may be cast, transposed and scaled on its way to a layer.
_COPIES_OF_WEIGHTS = 8


class ConstantBudget:
    """Counts what the rules write, and all that is computed from constants alone, since that is folded."""

    def __init__(self, weights: Iterable[ir.Value]) -> None:
        self._constants = set(weights)
        self._limit_bytes = _BASE_BYTES + _COPIES_OF_WEIGHTS * sum(map(_bytes_of, self._constants))
        self._spent_bytes = 0

    def charge(self, value: ir.Value) -> ir.Value:
        """Gives it back. Raises InvalidNodeError."""
        node = value.producer()
        if node is None or self._constants.issuperset(filter(None, node.inputs)):
            self._constants.add(value)
            self._spent_bytes += _bytes_of(value)
        if self._spent_bytes > self._limit_bytes:
            raise InvalidNodeError(
                f"brings the model's computed constants to {self._spent_bytes:,} bytes; "
                f"the limit is {self._limit_bytes:,}"
            )
        return value

    def alias(self, copy: ir.Value, value: ir.Value) -> ir.Value:
        """Gives back `copy`, which is only another name for `value`."""
        if value in self._constants:
            self._constants.add(copy)
        return copy


def _bytes_of(value: ir.Value) -> int:
    assert value.shape is not None
    assert value.dtype is not None
    return math.prod(value.shape.numpy()) * value.dtype.numpy().itemsize
