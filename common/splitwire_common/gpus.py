"""What the NVIDIA driver says about this machine. It needs no CUDA package, and creates no context."""

import ctypes
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from splitwire_common.errors import RuntimeUnavailableError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# Values of CUdevice_attribute.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_IN_CONTAINERS = "start a container with --runtime nvidia or --gpus all"
NO_DRIVER = f"there is no NVIDIA driver ({_LIBRARY} cannot be loaded). Install it, or {_IN_CONTAINERS}"
# By value of CUresult.
_PROBLEMS = {
    34: f"{_LIBRARY} is the toolkit's stub, not the driver. Take the stubs folder out of LD_LIBRARY_PATH",
    100: f"the NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES, and {_IN_CONTAINERS}",
    803: "the NVIDIA driver's library and its kernel module differ in version. Reboot after an upgrade",
    804: "CUDA's compatibility libraries do not support this GPU. Remove the cuda-compat package",
}


class NoDriverError(RuntimeUnavailableError):
    """The driver's library is not installed at all."""


class GpuUnavailableError(RuntimeUnavailableError):
    """Everything that keeps one runtime, or several, off a GPU. Each problem comes with its remedy."""

    def __init__(self, runtimes: str, device: str, problems: Iterable[str]) -> None:
        distinct = list(dict.fromkeys(problem.rstrip(".") for problem in problems))
        # A library's own complaint about the driver ends in the same words as ours.
        self.problems = [p for p in distinct if not any(p != other and p in other for other in distinct)]
        numbered = [f"({number}) {problem}" for number, problem in enumerate(self.problems, 1)]
        self.reasons = ". ".join(numbered if len(numbered) > 1 else self.problems)
        super().__init__(
            f"{runtimes} cannot use {device}: {self.reasons}. Use --device cpu to run without a GPU."
        )


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"


@dataclass(frozen=True)
class Driver:
    # The newest CUDA that it supports.
    cuda_version: tuple[int, int]
    gpus: tuple[Gpu, ...]

    def gpu(self, index: int) -> Gpu:
        """Raises RuntimeUnavailableError."""
        if index >= len(self.gpus):
            raise RuntimeUnavailableError(f"the NVIDIA driver finds only {self.list_gpus()}")
        return self.gpus[index]

    def list_gpus(self) -> str:
        return "; ".join(f"gpu:{index}, {gpu}" for index, gpu in enumerate(self.gpus))


def query_driver() -> Driver:
    """Raises RuntimeUnavailableError, with the cause and its remedy, unless there is a GPU."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise NoDriverError(NO_DRIVER) from error

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            unknown = f"the NVIDIA driver fails in {function}, with CUDA error {status}. See nvidia-smi"
            raise RuntimeUnavailableError(_PROBLEMS.get(status, unknown))

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call(function, ctypes.byref(result), *arguments)
        return result.value

    def describe(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major, minor = (
            number("cuDeviceGetAttribute", attribute, device)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return Gpu(name.value.decode(errors="replace"), (major, minor))

    call("cuInit", 0)
    version = number("cuDriverGetVersion")
    gpus = tuple(describe(number("cuDeviceGet", index)) for index in range(number("cuDeviceGetCount")))
    if not gpus:
        raise RuntimeUnavailableError(_PROBLEMS[100])
    return Driver((version // 1000, version % 1000 // 10), gpus)
