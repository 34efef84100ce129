"""Gets MXNet onto a GPU, or says everything that is in the way."""

import importlib.util
import os
from typing import Any

from splitwire_cloud.mxnet_loader import load_mxnet, reason
from splitwire_common.diagnosis import clash_of_builds, explained, installed_builds, old_driver
from splitwire_common.errors import RuntimeUnavailableError
from splitwire_common.extras import missing_extra
from splitwire_common.gpus import Gpu, GpuUnavailableError, query_driver

_BUILD, _CUDA_MAJOR = "mxnet-cu112", 11
# It has no PTX to compile for others. Machine code also runs on later minors of its major.
_MACHINE_CODE = ((5, 0), (6, 0), (7, 0), (8, 0), (8, 6))
_CPU_BUILD = f"mxnet is its build for the CPU. Run: pip uninstall mxnet; pip install {_BUILD}"


def load_mxnet_for_gpu(index: int) -> Any:
    """The `mxnet` module, in a build for CUDA. Raises GpuUnavailableError."""
    # TF32 has a 10-bit mantissa, and a bundle's halves were checked in full precision. MXNet has no switch.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    problems: list[str | None] = []
    lacking_code = None
    has_wheel = _BUILD in installed_builds("mxnet")
    try:
        driver = query_driver()
        lacking_code = _lacking_code(driver.gpu(index))
        problems.append(old_driver(_BUILD, _CUDA_MAJOR, driver) if has_wheel else None)
    except RuntimeUnavailableError as error:
        problems.append(str(error))
    build_problem = _build_problem()
    # Mending the installation would be in vain then. Only a build from source may have the code.
    problems.append(lacking_code if lacking_code and (has_wheel or build_problem) else build_problem)
    if any(problems):
        raise GpuUnavailableError("mxnet", f"gpu:{index}", filter(None, problems))
    return load_mxnet()


def gpu_context(mx: Any, index: int) -> Any:
    """Raises GpuUnavailableError. It runs a kernel of MXNet's and one of cuDNN's, to see that they work."""
    context = mx.gpu(index)
    try:
        x = mx.nd.ones((1, 2, 3, 3), context) + 1
        mx.nd.Convolution(x, x, kernel=(3, 3), num_filter=1, no_bias=True, cudnn_tune="off").asnumpy()
    except mx.MXNetError as error:
        problems = [f"mxnet fails on the GPU: {explained(reason(error))}", clash_of_builds("mxnet")]
        raise GpuUnavailableError("mxnet", f"gpu:{index}", filter(None, problems)) from error
    return context


def is_built_for_cuda(mx: Any) -> bool:
    return bool(mx.runtime.Features().is_enabled("CUDA"))


def _build_problem() -> str | None:
    if importlib.util.find_spec("mxnet") is None:
        return str(missing_extra("mxnet", _BUILD))
    try:
        return None if is_built_for_cuda(load_mxnet()) else clash_of_builds("mxnet") or _CPU_BUILD
    except RuntimeUnavailableError as error:
        return str(error)


def _lacking_code(gpu: Gpu) -> str | None:
    major, minor = gpu.capability
    if any(major == built[0] and minor >= built[1] for built in _MACHINE_CODE):
        return None
    age = "newer" if gpu.capability > _MACHINE_CODE[-1] else "older"
    return (
        f"{gpu} is {age} than {_BUILD}, which has machine code for sm_50 to sm_86 only. "
        "Serve from this GPU with onnxruntime-gpu"
    )
