"""A stored graph in the form that Gluon exports, for programs that have only MXNet."""

from splitwire_cloud.mxnet_graph import read_symbol, read_weights
from splitwire_common.files import FileStore
from splitwire_common.net import StoredGraph
from splitwire_common.tensors import Array

# The inputs that are auxiliary states. A symbol does not mark them: MXNet knows them by their operator.
_STATES = {
    "BatchNorm": slice(3, 5),
    "BatchNorm_v1": slice(3, 5),
    "CuDNNBatchNorm": slice(3, 5),
    "IdentityAttachKLSparseReg": slice(1, 2),
    "_contrib_BatchNormWithReLU": slice(3, 5),
    "_contrib_SyncBatchNorm": slice(3, 5),
}


def standalone(graph: StoredGraph, store: FileStore) -> tuple[str, dict[str, Array]]:
    """The symbol JSON, and the arrays of its .params file as "arg:NAME" or "aux:NAME". Raises BundleError."""
    symbol = read_symbol(graph, store)
    states = {
        source
        for node in symbol.nodes
        if node.op in _STATES
        for source, _, _ in node.inputs[_STATES[node.op]]
    }
    kinds = {node.name: "aux" if index in states else "arg" for index, node in enumerate(symbol.nodes)}
    weights = read_weights(symbol, graph, store)
    return symbol.to_json(), {f"{kinds[name]}:{name}": array for name, array in weights.items()}
