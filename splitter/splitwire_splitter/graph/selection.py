"""Finds the outputs that jump when a score changes in its last digit."""

import onnx_ir as ir

from splitwire_splitter.graph.native import is_native
from splitwire_splitter.graph.values import name_of, subgraphs_of, values_read_by

_SELECTING = {
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "NonMaxSuppression", "NonZero", "QuantizeLinear", "DynamicQuantizeLinear", "Round", "Sign", "TopK",
}  # fmt: skip
_SELECTING_IN_MXNET = ("nms", "detection", "proposal", "sort", "topk")


def selected_outputs(graph: ir.Graph) -> tuple[str, ...]:
    selected: set[ir.Value] = set()
    for node in graph:
        if _selects(node) or not selected.isdisjoint(values_read_by(node)):
            selected.update(node.outputs)
    return tuple(name_of(value) for value in graph.outputs if value in selected)


def _selects(node: ir.Node) -> bool:
    if is_native(node):
        return any(word in node.op_type.lower() for word in _SELECTING_IN_MXNET)
    return node.op_type in _SELECTING or any(
        _selects(child) for graph in subgraphs_of(node) for child in graph
    )
