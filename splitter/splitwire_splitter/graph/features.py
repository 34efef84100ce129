"""Tells feature maps, which bear a little noise, from tensors that do not.

Late in a detector, floats hold pixel coordinates and class numbers. Eight bits would move the boxes and
change the classes, and no error would show it.
"""

import onnx_ir as ir

from splitwire_splitter.graph.values import constant_of, name_of, static_shape

_MAKERS = {
    "Conv", "ConvTranspose", "Gemm", "GroupNormalization", "InstanceNormalization", "LayerNormalization",
    "MatMul",
}  # fmt: skip
# Their result is a feature map if their first input is one.
_KEEPERS = {
    "AveragePool", "BatchNormalization", "Clip", "DepthToSpace", "Dropout", "Elu", "Erf", "Flatten", "Gather",
    "Gelu", "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu",
    "LpNormalization", "LRN", "MaxPool", "Mish", "Neg", "Pad", "PRelu", "ReduceMean", "Relu", "Reshape",
    "Resize", "Selu", "Sigmoid", "Slice", "Softplus", "SpaceToDepth", "Split", "Squeeze", "Tanh", "Transpose",
    "Unsqueeze",
}  # fmt: skip
_MAX_BOX_COLUMNS = 8
_COMBINERS = {"Add", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Sum"}


def feature_maps(graph: ir.Graph) -> set[str]:
    """The tensors that come from learned layers through activations, pooling and rearrangement alone."""
    features: set[ir.Value | None] = set()
    for node in graph:
        if node.domain == "" and (
            (node.op_type in _MAKERS and not _converts_boxes(node, features))
            or (node.op_type in _KEEPERS and node.inputs[0] in features)
            or (node.op_type in _COMBINERS and all(v in features or _is_gentle(v, node) for v in node.inputs))
        ):
            features.update(node.outputs)
    return {name_of(value) for value in features if value is not None and value.name}


def _converts_boxes(node: ir.Node, features: set[ir.Value | None]) -> bool:
    """Some exports turn centres and sizes into corners with a small matrix."""
    if node.op_type not in ("Gemm", "MatMul") or not features.isdisjoint(node.inputs):
        return False
    return (static_shape(node.inputs[0]) or (0,))[-1] <= _MAX_BOX_COLUMNS


def _is_gentle(value: ir.Value | None, node: ir.Node) -> bool:
    """A constant that is a plain factor or a bias, as opposed to a grid, anchors or class numbers."""
    constant = constant_of(value)
    if constant is None or node.op_type == "Concat" or (node.op_type == "Mul" and not constant.any()):
        return False
    makers = [other.producer() for other in node.inputs if other is not None]
    return constant.size == 1 or any(maker is not None and maker.op_type in _MAKERS for maker in makers)
