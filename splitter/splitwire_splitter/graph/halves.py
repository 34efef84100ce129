"""Makes the two halves of a normalised model."""

import onnx_ir as ir

from splitwire_splitter.graph.cuts import Cut
from splitwire_splitter.graph.normalise import remove_dead_code


def top_half(model: ir.Model, cut: Cut) -> ir.Model:
    top = model.clone()
    values = _values_by_name(top.graph)
    top.graph.outputs[:] = [values[tensor.name] for tensor in cut.crossing]
    remove_dead_code(top.graph)
    return top


def bottom_half(model: ir.Model, cut: Cut) -> ir.Model:
    bottom = model.clone()
    values = _values_by_name(bottom.graph)
    inputs = []
    for tensor in cut.crossing:
        computed = values[tensor.name]
        inputs.append(ir.Value(name=computed.name, type=computed.type, shape=computed.shape))
        # This reaches the readers inside nested graphs too.
        computed.replace_all_uses_with(inputs[-1], replace_graph_outputs=True)
    remove_dead_code(bottom.graph)
    bottom.graph.inputs[:] = inputs
    return bottom


def _values_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    return {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
