"""Writes a native node back as the MXNet operator that it is."""

from dataclasses import replace

import onnx_ir as ir

from splitwire_cloud.mxnet_symbol import DTYPE_CODES, FOREIGN_OPS, NATIVE
from splitwire_splitter.graph.native import native_attributes
from splitwire_splitter.graph.values import dtype_name
from splitwire_splitter.mxnet_export.operation import Operation, shape_and_carrier
from splitwire_splitter.mxnet_export.symbols import Sym, UnsupportedError, apply, cast, weight


def lower_native(op: Operation) -> list[Sym]:
    """BlockGrads fence the operator in, since neither our rules nor our checks know what may fuse with it."""
    node = op.node
    if node.op_type in FOREIGN_OPS:
        raise UnsupportedError("it runs foreign code, which a bundle may not")
    op.ignore(*node.attributes)
    inputs = []
    for value, carried in zip(node.inputs, op.inputs, strict=True):
        x = cast(carried, _own_dtype(value))
        # An auxiliary state must be a bare variable.
        inputs.append(apply("BlockGrad", x) if x.data is None else weight(x))
    # Names such as __ctx_group__ are notes for training, and could be mistaken for ours.
    attrs = {key: text for key, text in native_attributes(node).items() if not key.startswith("__")}
    first = node.outputs[0]
    operator = Sym(
        node.op_type,
        shape_and_carrier(first)[0],
        _own_dtype(first),
        batched=any(x.batched for x in inputs),
        inputs=tuple(inputs),
        attrs={**attrs, NATIVE: 1},
    )
    results = []
    for index, value in enumerate(node.outputs):
        shape, carrier = shape_and_carrier(value)
        fence = apply("BlockGrad", operator, to_shape=shape, to_dtype=_own_dtype(value))
        results.append(cast(replace(fence, read_output=index), carrier))
    return results


def _own_dtype(value: ir.Value | None) -> str:
    """The operator's meaning depends on its types, so no wider one may stand in."""
    dtype = None if value is None else dtype_name(value)
    if dtype is None or dtype not in DTYPE_CODES:
        raise UnsupportedError(f"MXNet's kernels lack the type {dtype}")
    return dtype
