"""Lowers a normalised ONNX graph to an MXNet symbol made of stock operators. It does not need MXNet."""

from splitwire_splitter.mxnet_export.lowering import LoweringError, lower, store_mxnet

__all__ = ["LoweringError", "lower", "store_mxnet"]
