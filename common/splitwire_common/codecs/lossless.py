"""A tensor bit for bit."""

import numpy as np

from splitwire_common.codecs.packing import pack, unpack
from splitwire_common.tensors import Array, Tensors, TensorSpec, check_finite


class LosslessCoder:
    """Groups the first bytes of all values, then the second, and so on: exponents then compress well."""

    def __init__(self, tensor: TensorSpec) -> None:
        self._tensor = tensor
        self._dtype = np.dtype(tensor.dtype).newbyteorder("<")
        self.top_outputs = [tensor]

    def encode(self, top_outputs: Tensors) -> bytes:
        array = np.ascontiguousarray(top_outputs[self._tensor.name], self._dtype).reshape(-1)
        check_finite(self._tensor.name, array)
        planes = array.view(np.uint8).reshape(-1, self._dtype.itemsize).T
        return pack(*(np.ascontiguousarray(plane).data for plane in planes))

    def decode(self, data: bytes) -> Array:
        size = self._tensor.nbytes
        content = unpack(data, f"tensor {self._tensor.name!r}", min_bytes=size, max_bytes=size)
        planes = np.frombuffer(content, np.uint8).reshape(self._dtype.itemsize, self._tensor.size)
        array: Array = np.stack(list(planes), axis=1).view(self._dtype).reshape(self._tensor.static_shape)
        check_finite(self._tensor.name, array)
        return array
