"""PyCUDA's and cuda-bindings' faces of the GPU."""

import enum
import functools

import numpy as np


def pycuda(gpu):
    class Context:
        push, pop = staticmethod(gpu.push), staticmethod(gpu.pop)

    class Device:
        def __init__(self, number):
            if number:
                raise RuntimeError("cuDeviceGet failed: invalid device ordinal")

        def name(self):
            return gpu.name

        def compute_capability(self):
            return gpu.capability

        def get_attribute(self, attribute):
            return gpu.attribute(attribute)

        def retain_primary_context(self):
            return Context()

    class Stream:
        def __init__(self, flags=0):
            self.handle = gpu.create(gpu.streams)

        def __del__(self):
            gpu.destroy(gpu.streams, self.handle)

        def synchronize(self):
            gpu.drain(self.handle)

    class Event:
        def __init__(self, flags=0):
            self._handle = gpu.create(gpu.events)

        def __del__(self):
            gpu.destroy(gpu.events, self._handle)

        def record(self, stream):
            gpu.record(self._handle, stream.handle)

        def synchronize(self):
            gpu.wait(self._handle)

    class Allocation:
        def __init__(self, nbytes, *, pinned=False):
            self._address, self._pinned = gpu.allocate(nbytes, pinned=pinned), pinned
            if pinned:
                self.__array_interface__ = gpu.pinned[self._address].__array_interface__

        def __int__(self):
            return self._address

        def free(self):
            gpu.free(self._address, pinned=self._pinned)

    def pagelocked_empty(shape, dtype):
        assert dtype == np.uint8
        return np.asarray(Allocation(shape, pinned=True))

    return {
        "init": lambda: None,
        "get_version": lambda: (12, 6, 0),
        "Device": Device,
        "Stream": Stream,
        "Event": Event,
        "device_attribute": enum.IntEnum("device_attribute", {"MULTIPROCESSOR_COUNT": 16}),
        "event_flags": enum.IntFlag("event_flags", "BLOCKING_SYNC DISABLE_TIMING"),
        "pagelocked_empty": pagelocked_empty,
        "mem_alloc": Allocation,
        "memcpy_htod_async": lambda to, host, on: gpu.upload(to, host.ctypes.data, host.nbytes, on.handle),
        "memcpy_dtoh_async": lambda host, at, on: gpu.download(host.ctypes.data, at, host.nbytes, on.handle),
    }


def cuda_bindings(gpu):
    statuses = {
        MemoryError: ("CUDA_ERROR_OUT_OF_MEMORY", 2),
        IndexError: ("CUDA_ERROR_INVALID_DEVICE", 101),
        OSError: ("CUDA_ERROR_ILLEGAL_ADDRESS", 700),
    }
    result = enum.IntEnum("CUresult", [("CUDA_SUCCESS", 0), *statuses.values()])
    attributes = {"MULTIPROCESSOR_COUNT": 16, "COMPUTE_CAPABILITY_MAJOR": 75, "COMPUTE_CAPABILITY_MINOR": 76}

    def with_status(function, *arguments):
        try:
            value = function(*arguments)
        except tuple(statuses) as error:
            return result[statuses[type(error)][0]], None
        return (result.CUDA_SUCCESS,) if value is None else (result.CUDA_SUCCESS, value)

    functions = {
        "cuInit": lambda flags: None,
        "cuDeviceGet": lambda ordinal: [0][ordinal],
        "cuDeviceGetName": lambda length, device: gpu.name.encode() + b"\0".ljust(length - len(gpu.name)),
        "cuDeviceGetAttribute": lambda attribute, device: gpu.attribute(attribute),
        "cuDevicePrimaryCtxRetain": lambda device: 1,
        "cuDevicePrimaryCtxRelease": lambda device: None,
        "cuCtxPushCurrent": lambda context: gpu.push(),
        "cuCtxPopCurrent": lambda: gpu.pop(),
        "cuMemHostAlloc": lambda nbytes, flags: gpu.allocate(nbytes, pinned=True),
        "cuMemFreeHost": lambda address: gpu.free(address, pinned=True),
        "cuMemAlloc": lambda nbytes: gpu.allocate(nbytes),
        "cuMemFree": lambda address: gpu.free(address),
        "cuMemcpyHtoDAsync": gpu.upload,
        "cuMemcpyDtoHAsync": gpu.download,
        "cuStreamCreate": lambda flags: gpu.create(gpu.streams),
        "cuStreamDestroy": lambda stream: gpu.destroy(gpu.streams, stream),
        "cuStreamSynchronize": gpu.drain,
        "cuEventCreate": lambda flags: gpu.create(gpu.events),
        "cuEventDestroy": lambda event: gpu.destroy(gpu.events, event),
        "cuEventRecord": gpu.record,
        "cuEventSynchronize": gpu.wait,
    }
    enums = [
        result,
        enum.IntEnum(
            "CUdevice_attribute", {f"CU_DEVICE_ATTRIBUTE_{name}": n for name, n in attributes.items()}
        ),
        enum.IntEnum("CUstream_flags", {"CU_STREAM_NON_BLOCKING": 1}),
        enum.IntEnum("CUevent_flags", {"CU_EVENT_BLOCKING_SYNC": 1, "CU_EVENT_DISABLE_TIMING": 2}),
    ]
    members = {name: functools.partial(with_status, function) for name, function in functions.items()}
    return members | {each.__name__: each for each in enums} | {"CUDA_VERSION": 12060}
