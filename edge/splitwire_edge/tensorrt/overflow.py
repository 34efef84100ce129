"""Makes an FP16 overflow visible.

Checking the outputs is not enough. An infinity becomes NaN in the next convolution, a GPU's ReLU turns NaN
into 0, and the frame would pass for an empty scene. So the engine also returns the sums of the tensors
whose overflow could get lost.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from splitwire_common.errors import TensorError
from splitwire_common.tensors import Array, TensorSpec
from splitwire_edge.tensorrt.edits import Editor, attribute
from splitwire_edge.tensorrt.half import PRODUCTS

# If any value of an operand is not finite, neither is some value of the result.
_REVEALING = frozenset(
    "Add Concat DepthToSpace Flatten Gemm HardSwish Identity LeakyRelu MatMul Mish Mul Reshape SpaceToDepth "
    "Split Squeeze Sub Transpose Unsqueeze".split()
)
# These give the right result for an infinity.
_SATURATING = frozenset({"HardSigmoid", "Sigmoid", "Tanh"})


class HalfOverflowError(TensorError):
    """A frame's values left the range of FP16."""


@dataclass(frozen=True)
class OverflowGuard:
    output: TensorSpec
    # One for each value of the output, in the order of the graph.
    watched: tuple[str, ...]

    def check(self, sums: Array) -> None:
        if (failed := np.flatnonzero(~np.isfinite(sums))).size:
            raise HalfOverflowError(
                f"FP16 overflowed on this frame, in or before tensor {self.watched[failed[0]]!r}. "
                "Use the precision fp32, with a model that was exported in FP32."
            )


def add_guard(graph: onnx.GraphProto, halves: Mapping[str, str]) -> OverflowGuard | None:
    """`halves` has the FP16 tensors, and what messages call them. None if nothing can overflow."""
    editor = Editor(graph)
    watched = _to_watch(graph, halves, editor)
    if not watched:
        return None
    last_axis = editor.constant(np.array([-1], np.int64), "overflow.last")
    sums = []
    for name in watched:
        wide = editor.op("Cast", [name], f"{name}.wide", to=onnx.TensorProto.FLOAT)
        # Row by row first, which a GPU does in parallel.
        rows = editor.op("ReduceSum", [wide, last_axis], f"{name}.rows")
        total = editor.op("ReduceSum", [rows], f"{name}.total")
        sums.append(editor.op("Reshape", [total, last_axis], f"{name}.sum"))
    output = editor.op("Concat", sums, "overflow", axis=0)
    graph.node.extend(editor.nodes)
    graph.output.append(onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [len(sums)]))
    spec = TensorSpec(name=output, dtype="float32", shape=(len(sums),))
    return OverflowGuard(spec, tuple(halves[name] for name in watched))


def _to_watch(graph: onnx.GraphProto, halves: Mapping[str, str], editor: Editor) -> list[str]:
    """Only what a product reads or what leaves FP16: an engine stores those anyway, so no fusion is lost."""
    stored = {name for node in graph.node if node.op_type in {*PRODUCTS, "Cast"} for name in node.input}
    watched, covered = [], set[str]()
    for node in reversed(graph.node):
        for name in node.output:
            if name in halves and name in stored and name not in covered and not _saturates(node):
                watched.append(name)
                covered.add(name)
        if covered.issuperset(node.output) and _reveals(node, editor):
            covered.update(node.input)
    return watched[::-1]


def _saturates(node: onnx.NodeProto) -> bool:
    return node.op_type in _SATURATING or (
        node.op_type == "Clip" and len(list(filter(None, node.input))) == 3
    )


def _reveals(node: onnx.NodeProto, editor: Editor) -> bool:
    if node.op_type == "Conv" and node.input[1] in editor.constants:
        # A stride beyond the kernel skips values.
        return bool(max(attribute(node, "strides", [1])) <= min(editor.constants[node.input[1]].dims[2:]))
    return node.op_type in _REVEALING
