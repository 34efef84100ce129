"""Standard ONNX for the MXNet operators that stay whole in a graph, so that ONNX Runtime can run them."""

from splitwire_splitter.native_forms.expansion import expand_native, has_onnx_form

__all__ = ["expand_native", "has_onnx_form"]
