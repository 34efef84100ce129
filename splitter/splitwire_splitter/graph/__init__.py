"""Analysis and surgery on the one graph form, ONNX held in onnx-ir."""
