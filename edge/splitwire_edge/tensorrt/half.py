"""Puts FP16 into the graph itself, which is the only way that TensorRT 11 has."""

import collections
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from splitwire_edge.tensorrt.edits import Editor, ancestors, attribute, reads, set_nodes

PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# These go to FP16 if their operands already are. Sums, powers, quotients and the like never do.
_FOLLOWERS = frozenset(
    "Add AveragePool Clip Concat DepthToSpace Flatten HardSigmoid HardSwish Identity LeakyRelu MaxPool Mish "
    "Mul Pad PRelu Relu Reshape Resize Sigmoid Slice Softplus SpaceToDepth Split Squeeze Sub Tanh Transpose "
    "Unsqueeze".split()
)
_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_RANGE = np.finfo(np.float16)


def to_half(graph: onnx.GraphProto, types: Mapping[str, int], crossing: Collection[str]) -> dict[str, str]:
    """Converts what leads up to `crossing`. Gives the new FP16 tensors' original names, by their own."""
    _fold_batch_norms(graph)
    editor, model_part = Editor(graph), ancestors(graph.node, crossing)
    halves: dict[str, str] = {}
    computed_in_half: set[str] = set()

    def is_float(name: str) -> bool:
        return (editor.constants[name].data_type if name in editor.constants else types.get(name)) == _FLOAT

    def is_ready(name: str, op_type: str) -> bool:
        if name in editor.constants:
            largest = np.abs(editor.values_of(name)).max(initial=0)
            return bool(largest == 0 or _RANGE.smallest_normal <= largest <= _RANGE.max)
        return op_type in PRODUCTS or name in computed_in_half

    def half_of(name: str) -> str:
        if name not in halves and name in editor.constants:
            halves[name] = editor.constant(editor.values_of(name).astype(np.float16), f"{name}.fp16")
        elif name not in halves:
            halves[name] = editor.op("Cast", [name], f"{name}.fp16", to=_HALF)
        return halves[name]

    for node in graph.node:
        # Resize takes its scales in FP32 whatever it resizes.
        operands = node.input[:1] if node.op_type == "Resize" else node.input
        places = [place for place, name in enumerate(operands) if is_float(name)]
        if not (
            node.op_type in PRODUCTS | _FOLLOWERS
            and not node.domain
            and not model_part.isdisjoint(node.output)
            and all(map(is_float, node.output))
            and all(is_ready(node.input[place], node.op_type) for place in places)
        ):
            editor.nodes.append(node)
            continue
        for place in places:
            node.input[place] = half_of(node.input[place])
        editor.nodes.append(node)
        for place, name in enumerate(node.output):
            node.output[place] = halves[name] = editor.free_name(f"{name}.fp16")
            computed_in_half.add(name)
            # For readers that stay in FP32. Without any, it is dropped.
            editor.nodes.append(onnx.helper.make_node("Cast", [halves[name]], [name], to=_FLOAT))
    set_nodes(graph, editor.nodes)
    return {half: name for name, half in halves.items() if name not in editor.constants}


def _fold_batch_norms(graph: onnx.GraphProto) -> None:
    """What a convolution gives before its normalisation, and the variances, need not fit FP16."""
    editor = Editor(graph)
    readers = collections.Counter(name for node in graph.node for name in reads(node))
    readers.update(value.name for value in graph.output)
    convolutions = {node.output[0]: node for node in graph.node if node.op_type == "Conv"}
    for node in graph.node:
        conv = convolutions.get(node.input[0]) if node.op_type == "BatchNormalization" else None
        parameters = [*node.input[1:], *filter(None, conv.input[1:])] if conv else []
        if conv is None or readers[node.input[0]] > 1 or not editor.constants.keys() >= set(parameters):
            editor.nodes.append(node)
            continue
        gain, shift, mean, variance, weights, *bias = map(editor.values_of, parameters)
        scale = gain / np.sqrt(variance.astype(np.float64) + attribute(node, "epsilon", 1e-5))
        folded = (weights.T * scale).T, (sum(bias) - mean) * scale + shift
        conv.input[1:] = [editor.constant(each.astype(weights.dtype), node.output[0]) for each in folded]
        conv.output[0] = node.output[0]
    set_nodes(graph, editor.nodes)
