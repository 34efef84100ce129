"""MXNet operators that stay whole in the graph, for MXNet to run as they are.

Such a node has MXNet's name for the operator and MXNet's attributes, as text. ONNX cannot infer its
outputs, so it records them.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import pydantic

from splitwire_common.tensors import TensorSpec
from splitwire_splitter.graph.builder import GraphBuilder, tensor_value

DOMAIN = "mxnet"
_OUTPUTS = "__outputs__"
_SPECS = pydantic.TypeAdapter(list[TensorSpec])


def add_native(
    builder: GraphBuilder,
    operator: str,
    inputs: Sequence[ir.Value],
    attributes: Mapping[str, str],
    outputs: Sequence[TensorSpec],
) -> list[ir.Value]:
    """`outputs` have fixed shapes, for one frame. Their names are made unique."""
    values = [tensor_value(builder.unique_name(spec.name), spec.dtype, spec.static_shape) for spec in outputs]
    recorded = {**attributes, _OUTPUTS: _SPECS.dump_json(list(outputs)).decode()}
    builder.graph.opset_imports[DOMAIN] = 1
    builder.graph.append(ir.node(operator, inputs, recorded, domain=DOMAIN, outputs=values))
    return values


def is_native(node: ir.Node) -> bool:
    return node.domain == DOMAIN and _OUTPUTS in node.attributes


def native_attributes(node: ir.Node) -> dict[str, str]:
    return {name: attribute.as_string() for name, attribute in node.attributes.items() if name != _OUTPUTS}


def native_outputs(node: ir.Node) -> list[TensorSpec]:
    return _SPECS.validate_json(node.attributes[_OUTPUTS].as_string())
