"""Applies the rules to a whole graph, and reports together all that they cannot lower."""

import collections
import contextlib

import onnx_ir as ir

from splitwire_cloud.mxnet_symbol import VARIABLE
from splitwire_common.errors import ModelError
from splitwire_common.files import MemoryStore
from splitwire_common.net import StoredGraph
from splitwire_common.tensors import Array, format_shape
from splitwire_splitter.graph.native import is_native
from splitwire_splitter.graph.values import BATCH, constant_of, dtype_name, name_of
from splitwire_splitter.mxnet_export import (
    activation_rules,
    elementwise_rules,
    layout_rules,
    matrix_rules,
    normalisation_rules,
    reduction_rules,
    resize_rules,
    window_rules,
)
from splitwire_splitter.mxnet_export.native_rule import lower_native
from splitwire_splitter.mxnet_export.operation import Operation, Rule, shape_and_carrier
from splitwire_splitter.mxnet_export.serialise import serialise
from splitwire_splitter.mxnet_export.symbols import Sym, UnsupportedError, constant

_MAX_AXES = 6

RULES: dict[str, Rule] = {
    **activation_rules.RULES,
    **elementwise_rules.RULES,
    **layout_rules.RULES,
    **matrix_rules.RULES,
    **normalisation_rules.RULES,
    **reduction_rules.RULES,
    **resize_rules.RULES,
    **window_rules.RULES,
}


class LoweringError(ModelError):
    """Parts of a graph have no exact MXNet form. The message lists them all."""


def store_mxnet(model: ir.Model, store: MemoryStore) -> StoredGraph:
    """Adds the symbol and weights of a normalised model to `store`. Raises LoweringError."""
    symbol, weights = lower(model)
    files = {name: store.add(array) for name, array in weights.items()}
    return StoredGraph(graph=store.add(symbol.encode()), weights=files)


def lower(model: ir.Model) -> tuple[str, dict[str, Array]]:
    """The symbol JSON of a normalised model, and its weights by variable name. Raises LoweringError."""
    graph = model.graph
    lowered: dict[ir.Value, Sym] = {}
    refused: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for value in (*graph.inputs, *graph.initializers.values()):
        _add_variable(value, lowered)
    for node in graph:
        try:
            lowered.update(_lower_node(node, lowered))
        except UnsupportedError as error:
            refused[node.op_type, str(error)].append(next(v.name for v in node.outputs if v.name))
            # Stand-ins let the nodes that follow be judged too.
            for value in node.outputs:
                _add_variable(value, lowered)
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if value.producer() is None:
            try:
                _require_tensor(value)
            except UnsupportedError as error:
                refused["tensor", str(error)].append(name_of(value))
    if refused:
        problems = [f"{kind} {', '.join(map(repr, names))}: {why}" for (kind, why), names in refused.items()]
        raise LoweringError(f"the graph cannot be lowered to MXNet: {'; '.join(problems)}")
    return serialise(
        {lowered[value]: str(dtype_name(value)) for value in graph.inputs},
        {name_of(value): (lowered[value], str(dtype_name(value))) for value in graph.outputs},
    )


def _add_variable(value: ir.Value, lowered: dict[ir.Value, Sym]) -> None:
    # A value that MXNet cannot hold is reported by the nodes that need it; many are only read as settings.
    with contextlib.suppress(UnsupportedError):
        shape, dtype = shape_and_carrier(value)
        if (data := constant_of(value)) is not None:
            lowered[value] = constant(data, dtype, name_of(value))
        else:
            batched = bool(value.shape and value.shape[0] == ir.SymbolicDim(BATCH))
            lowered[value] = Sym(VARIABLE, shape, dtype, batched, name=value.name or "")


def _require_tensor(value: ir.Value) -> None:
    shape, _ = shape_and_carrier(value)
    if 0 in shape:
        raise UnsupportedError("MXNet has no empty tensors")
    if len(shape) > _MAX_AXES:
        raise UnsupportedError(f"MXNet fails on tensors of more than {_MAX_AXES} axes")


def _lower_node(node: ir.Node, lowered: dict[ir.Value, Sym]) -> dict[ir.Value, Sym]:
    rule = lower_native if is_native(node) else RULES.get(node.op_type) if node.domain == "" else None
    if rule is None:
        raise UnsupportedError("the operator is not supported")
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    for value in used:
        _require_tensor(value)
        if dtype_name(value) in ("int16", "uint16"):
            raise UnsupportedError("MXNet has no 16-bit integers to compute in")
    operation = Operation(node, lowered)
    if node.op_type != "Concat" and node.inputs and 0 in operation.input().shape:
        raise UnsupportedError("MXNet has no empty tensors")
    result = rule(operation)
    results = dict(zip(node.outputs, [result] if isinstance(result, Sym) else result, strict=False))
    if operation.unread_attributes:
        raise UnsupportedError(f"attribute {', '.join(sorted(operation.unread_attributes))} is not supported")
    for value in used:
        if value not in results:
            raise UnsupportedError(f"its output {value.index()} is not supported")
        found = results[value]
        if (found.shape, found.dtype) != shape_and_carrier(value):
            raise UnsupportedError(f"MXNet would give {found.dtype} {format_shape(found.shape)}")
    return results
