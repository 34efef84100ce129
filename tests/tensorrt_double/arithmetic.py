"""Makes ONNX Runtime compute as a GPU does. On a CPU it would quietly widen FP16."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
# A GPU's maximum passes over NaN.
_HIDING_NAN = {"Relu", "Clip", "MaxPool", "ReduceMax"}


def element_types(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, check_type=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def as_on_a_gpu(source, rounded):
    """All in FP32, with the tensors in `rounded` taken through FP16."""
    model, types = onnx.ModelProto.FromString(source.SerializeToString()), element_types(source)
    graph, nodes = model.graph, []
    for tensor in graph.initializer:
        if tensor.data_type == HALF:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f"), tensor.name))
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == HALF:
            value.type.tensor_type.elem_type = FLOAT
    graph.initializer.append(numpy_helper.from_array(np.float32(-np.inf), "double/lowest"))
    for index, node in enumerate(source.graph.node):
        node = onnx.NodeProto.FromString(node.SerializeToString())
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == HALF:
                attribute.i = FLOAT
        if node.op_type in _HIDING_NAN and types.get(node.input[0]) in (FLOAT, HALF):
            is_nan, hidden = f"double/{index}/nan", f"double/{index}/hidden"
            nodes.append(helper.make_node("IsNaN", node.input[:1], [is_nan]))
            nodes.append(helper.make_node("Where", [is_nan, "double/lowest", node.input[0]], [hidden]))
            node.input[0] = hidden
        nodes.append(node)
        for place, name in enumerate(node.output):
            if name in rounded:
                node.output[place], half = f"double/{name}/exact", f"double/{name}/half"
                nodes.append(helper.make_node("Cast", [node.output[place]], [half], to=HALF))
                nodes.append(helper.make_node("Cast", [half], [name], to=FLOAT))
    del graph.node[:]
    graph.node.extend(nodes)
    return model
