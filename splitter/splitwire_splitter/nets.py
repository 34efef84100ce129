"""Stores a half in every format that can hold it."""

import onnx_ir as ir

from splitwire_common.files import MemoryStore
from splitwire_common.net import MXNET, Net
from splitwire_splitter.mxnet_export import LoweringError, store_mxnet
from splitwire_splitter.onnx_export import onnx_net


def in_both_formats(model: ir.Model, store: MemoryStore) -> Net:
    net = onnx_net(model, store)
    try:
        return net.with_graph(MXNET, store_mxnet(model, store))
    except LoweringError as error:
        return net.without_graph(MXNET, str(error))
