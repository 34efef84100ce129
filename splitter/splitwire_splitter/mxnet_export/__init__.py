"""Lowers a normalised ONNX graph to an MXNet symbol made of stock operators. It does not need MXNet."""

from splitwire_splitter.mxnet_export.lowering import LoweringError, lower, store_mxnet
from splitwire_splitter.mxnet_export.standalone import standalone

__all__ = ["LoweringError", "lower", "standalone", "store_mxnet"]
