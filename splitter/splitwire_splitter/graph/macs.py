"""Multiply-adds of convolutions and matrix products, which is nearly all of a detector's work."""

import math

import onnx_ir as ir

from splitwire_splitter.graph.values import static_shape, subgraphs_of

# By operator: the position of its weights among the inputs.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul"}


def count_macs(node: ir.Node) -> int:
    """For one frame. Of a node's nested graphs the dearest counts, once. Unknown shapes count nothing."""
    if nested := [sum(map(count_macs, graph)) for graph in subgraphs_of(node)]:
        return max(nested)
    shapes = [static_shape(value) for value in node.inputs]
    output = static_shape(node.outputs[0])
    if node.domain != "" or output is None or not shapes or not shapes[0]:
        return 0
    if node.op_type in _CONVOLUTIONS and (weights := shapes[_CONVOLUTIONS[node.op_type]]):
        return math.prod(output) * math.prod(weights[1:])
    if node.op_type == "ConvTranspose" and shapes[1]:
        return math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if node.op_type in _PRODUCTS:
        return math.prod(output) * shapes[0][-1]
    if node.op_type == "Gemm":
        return math.prod(output) * shapes[0][0 if node.attributes.get_int("transA") else 1]
    return 0
