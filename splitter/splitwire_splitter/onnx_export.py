"""Stores a normalised graph as an ONNX net, with its weights as files of their own."""

import onnx
import onnx_ir as ir

from splitwire_common.files import MemoryStore
from splitwire_common.net import ONNX, Net, StoredGraph
from splitwire_splitter.graph.values import BATCH, name_of, spec_of

# Smaller constants cost less inside the graph than as files.
_MIN_WEIGHT_FILE_BYTES = 1024


def onnx_net(model: ir.Model, store: MemoryStore) -> Net:
    first_shape = model.graph.inputs[0].shape
    return Net(
        inputs=tuple(map(spec_of, model.graph.inputs)),
        outputs=tuple(map(spec_of, model.graph.outputs)),
        batchable=bool(first_shape and first_shape[0] == ir.SymbolicDim(BATCH)),
        graphs={ONNX: _store_graph(model, store)},
    )


def _store_graph(model: ir.Model, store: MemoryStore) -> StoredGraph:
    skeleton = model.clone()
    # Node names must be unique too, and this way a runtime's complaint names a tensor that users know.
    for node in skeleton.graph.all_nodes():
        node.name = next((value.name for value in node.outputs if value.name), None)
    weights = {}
    for value in skeleton.graph.initializers.values():
        tensor, name = value.const_value, name_of(value)
        if (
            tensor is not None
            and tensor.dtype != ir.DataType.STRING
            and tensor.nbytes >= _MIN_WEIGHT_FILE_BYTES
        ):
            weights[name] = store.add(tensor.tobytes())
            value.const_value = ir.ExternalTensor(
                weights[name], 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
    proto: onnx.ModelProto = ir.to_proto(skeleton)
    del proto.graph.value_info[:]
    return StoredGraph(graph=store.add(proto.SerializeToString(deterministic=True)), weights=weights)
