"""Turns a stored ONNX graph back into a self-contained model."""

from collections.abc import Iterable, Sequence

import onnx
from google.protobuf.message import DecodeError

from splitwire_common.errors import BundleError, TensorError
from splitwire_common.files import FileStore
from splitwire_common.net import Net, StoredGraph
from splitwire_common.tensors import TensorSpec, check_names


def assemble_onnx(net: Net, graph: StoredGraph, store: FileStore) -> bytes:
    """The serialised model with its weights inside, checked against what `net` declares."""
    try:
        model = onnx.ModelProto.FromString(store.read(graph.graph))
        _check_interface(model.graph.input, net.inputs)
        _check_interface(model.graph.output, net.outputs)
        external = [t for t in model.graph.initializer if t.data_location == onnx.TensorProto.EXTERNAL]
        check_names(graph.weights, {tensor.name for tensor in external})
    except (DecodeError, TensorError) as error:
        raise BundleError(f"the bundle's ONNX graph disagrees with its manifest: {error}") from error
    for tensor in external:
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = store.read(graph.weights[tensor.name])
    return model.SerializeToString()


def _check_interface(values: Iterable[onnx.ValueInfoProto], specs: Sequence[TensorSpec]) -> None:
    types = {value.name: value.type.tensor_type for value in values}
    check_names(types, [spec.name for spec in specs])
    for spec in specs:
        found = types[spec.name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(found.elem_type).name
        # The batch axis is symbolic in the graph, and 1 in the manifest.
        shape = [size.dim_value if size.HasField("dim_value") else 1 for size in found.shape.dim]
        if dtype != spec.dtype or not spec.fits(shape):
            raise TensorError(f"the graph has {dtype} {shape} for tensor {spec}")
