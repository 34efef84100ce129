"""Small questions about values and nodes that all graph code asks."""

from collections.abc import Iterator
from typing import get_args

import onnx_ir as ir

from splitwire_common.errors import ModelError
from splitwire_common.tensors import Array, DType, TensorSpec

# The name of axis 0 in a graph whose batch axis is free.
BATCH = "batch"


def name_of(value: ir.Value) -> str:
    assert value.name, "normalised graphs name every value"
    return value.name


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def frame_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    """The shape for one frame, with None for whatever depends on the data."""
    if value.shape is None:
        return None
    return tuple(s if isinstance(s, int) else 1 if s.value == BATCH else None for s in value.shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape for one frame, or None unless all of it is known."""
    shape = None if value is None else frame_shape(value)
    if shape is None or None in shape:
        return None
    return tuple(size for size in shape if size is not None)


def dtype_name(value: ir.Value) -> DType | None:
    """The element type, or None for what no runtime interface carries: strings, sequences and the like."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return None
    name = value.type.dtype.numpy().name
    return next((known for known in get_args(DType) if known == name), None)


def spec_of(value: ir.Value) -> TensorSpec:
    dtype = dtype_name(value)
    if dtype is None:
        raise ModelError(f"{value.name!r} is of type {value.type}; only tensors of numbers are supported")
    return TensorSpec(name=name_of(value), dtype=dtype, shape=frame_shape(value))


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def values_read_by(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its nested graphs read without listing them."""
    read = [value for value in node.inputs if value is not None]
    for graph in subgraphs_of(node):
        inner = [value for child in graph for value in values_read_by(child)] + list(graph.outputs)
        own = {*graph.inputs, *graph.initializers.values(), *(v for child in graph for v in child.outputs)}
        read += [value for value in inner if value not in own]
    return list(dict.fromkeys(read))
