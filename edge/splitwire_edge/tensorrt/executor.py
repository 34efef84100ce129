"""Runs a loaded engine. All of it is called with the device's context current."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitwire_common.errors import InferenceError, RuntimeUnavailableError, TensorError
from splitwire_common.tensors import Array, Tensors, TensorSpec, check_names, format_shape
from splitwire_edge.tensorrt.devices.base import Buffer, Device
from splitwire_edge.tensorrt.graph import Interface
from splitwire_edge.tensorrt.library import log_of

FRAMES_IN_FLIGHT = 2
# By the name in trt.DataType. trt.nptype fails under some versions of NumPy.
_DTYPES = {
    "FLOAT": "float32", "HALF": "float16", "INT8": "int8", "UINT8": "uint8",
    "INT32": "int32", "INT64": "int64", "BOOL": "bool",
}  # fmt: skip


@dataclass(eq=False)
class Slot:
    """The memory of one frame in flight, by tensor name."""

    buffers: dict[str, Buffer]
    done: int
    batch: int = 1


class Executor:
    """One stream serves the slots in turn: the CPU fills or empties one while the GPU works on the other."""

    def __init__(self, trt: Any, engine: Any, device: Device, interface: Interface) -> None:
        """Raises RuntimeUnavailableError, or TensorError if the engine is not what `interface` says."""
        self._log, self._device, self._interface = log_of(trt), device, interface
        self._inputs = {spec.name: spec for spec in interface.inputs}
        guard = [interface.guard.output] if interface.guard else []
        self._outputs = {spec.name: spec for spec in (*interface.outputs, *guard)}
        self._dtypes = _checked_dtypes(trt, engine, self._inputs, self._outputs)
        self._context = engine.create_execution_context()
        if self._context is None:
            raise RuntimeUnavailableError(f"TensorRT cannot run the engine: {self._log.take_errors()}")
        self._batch = 0
        self._set_batch(interface.max_batch)
        sizes = {name: self._nbytes(name, shape) for name, shape in self._shapes.items()}
        self._free = [
            Slot({name: device.allocate(size) for name, size in sizes.items()}, device.new_event())
            for _ in range(FRAMES_IN_FLIGHT)
        ]

    def start(self, inputs: Tensors, batch: int) -> Slot:
        if batch > self._interface.max_batch:
            raise TensorError(
                f"a batch of {batch} frames is too large: the engine takes up to {self._interface.max_batch}"
            )
        if not self._free:
            raise InferenceError(f"{FRAMES_IN_FLIGHT} frames are in flight already")
        slot = self._free[-1]
        with self._drained_on_failure():
            self._set_batch(batch)
            self._enqueue(slot, inputs)
        slot.batch = batch
        return self._free.pop()

    def finish(self, slot: Slot) -> dict[str, Array]:
        try:
            with self._drained_on_failure():
                self._device.wait(slot.done)
            shapes = self._interface.shapes(slot.batch)
            outputs = {
                name: self._view(slot, name, shapes[name]).astype(spec.dtype)
                for name, spec in self._outputs.items()
            }
        finally:
            self._free.append(slot)
        if guard := self._interface.guard:
            guard.check(outputs.pop(guard.output.name))
        return outputs

    def close(self) -> None:
        """An error's traceback can keep this object, but must not keep TensorRT's."""
        self._context = None
        self._free.clear()

    @contextlib.contextmanager
    def _drained_on_failure(self) -> Iterator[None]:
        """The slot will be used again, and copies from or to it may still be queued."""
        try:
            yield
        except BaseException as error:
            try:
                self._device.drain()
            except Exception:
                # Not a frame's error: no later frame can succeed, and a supervisor must learn of it.
                raise RuntimeUnavailableError(
                    f"the GPU's context is broken for good, so restart this process: {error}"
                ) from error
            raise

    def _enqueue(self, slot: Slot, inputs: Tensors) -> None:
        for name in self._inputs:
            staged = self._view(slot, name, self._shapes[name])
            np.copyto(staged, inputs[name], casting="same_kind")
            if staged.dtype != inputs[name].dtype and not np.array_equal(staged, inputs[name]):
                raise TensorError(f"tensor {name!r} needs 64 bits, and this TensorRT computes in 32")
            self._device.upload(slot.buffers[name], staged.nbytes)
        for name, buffer in slot.buffers.items():
            if not self._context.set_tensor_address(name, buffer.address):
                raise InferenceError(f"tensorrt cannot bind tensor {name!r}: {self._log.take_errors()}")
        if not self._context.execute_async_v3(self._device.stream):
            raise InferenceError(f"tensorrt cannot start the frame: {self._log.take_errors()}")
        for name in self._outputs:
            self._device.download(slot.buffers[name], self._nbytes(name, self._shapes[name]))
        self._device.record(slot.done)

    def _set_batch(self, batch: int) -> None:
        if batch == self._batch:
            return
        # The frame in flight still needs the old shapes.
        self._device.drain()
        self._batch, expected = 0, self._interface.shapes(batch)
        for name in self._inputs:
            if not self._context.set_input_shape(name, expected[name]):
                raise TensorError(
                    f"the engine does not take {format_shape(expected[name])} for tensor {name!r}: "
                    f"{self._log.take_errors()}"
                )
        self._shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in expected}
        for name, shape in self._shapes.items():
            if shape != expected[name] or min(shape, default=1) < 1:
                raise TensorError(
                    f"the engine's tensor {name!r} is {format_shape(shape)}; "
                    f"expected {format_shape(expected[name])}, with no size under 1"
                )
        self._batch = batch

    def _nbytes(self, name: str, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self._dtypes[name].itemsize

    def _view(self, slot: Slot, name: str, shape: tuple[int, ...]) -> Array:
        return slot.buffers[name].host[: self._nbytes(name, shape)].view(self._dtypes[name]).reshape(shape)


def _checked_dtypes(
    trt: Any, engine: Any, inputs: dict[str, TensorSpec], outputs: dict[str, TensorSpec]
) -> dict[str, np.dtype[Any]]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    for mode, specs in ((trt.TensorIOMode.INPUT, inputs), (trt.TensorIOMode.OUTPUT, outputs)):
        check_names([name for name in names if engine.get_tensor_mode(name) == mode], specs)
    dtypes = {}
    for name, spec in (inputs | outputs).items():
        found = engine.get_tensor_dtype(name).name
        wanted = "int32" if spec.dtype == "int64" and not hasattr(trt.DataType, "INT64") else spec.dtype
        if _DTYPES.get(found) != wanted:
            raise TensorError(f"the engine has {_DTYPES.get(found, found)} for tensor {spec}")
        if (
            engine.get_tensor_format(name) != trt.TensorFormat.LINEAR
            or engine.get_tensor_location(name) != trt.TensorLocation.DEVICE
        ):
            raise TensorError(f"the engine does not keep tensor {spec} as a plain array on the GPU")
        dtypes[name] = np.dtype(wanted)
    return dtypes
