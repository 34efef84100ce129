"""The top net as a TensorRT engine. Nothing here loads TensorRT or CUDA before it is opened."""
