"""A strict stand-in for TensorRT and the CUDA under it. ONNX Runtime does the arithmetic.

Where the real ones return None, False or -1, so does this. What would be undefined behaviour is a violation,
which fails the test even if the product swallows the exception.
"""

import atexit
import contextlib
import functools
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest

from splitwire_edge.tensorrt import devices
from tests.tensorrt_double.cuda import cuda_bindings, pycuda
from tests.tensorrt_double.gpu import Gpu
from tests.tensorrt_double.trt import tensorrt

VERSIONS = ("8.6.1", "10.3.0", "11.4.0.106")
LIBRARIES = {"pycuda": "pycuda.driver", "cuda-bindings": "cuda.bindings.driver"}


def _modules(gpu, version):
    members = {
        "tensorrt": tensorrt(gpu, version),
        "pycuda.driver": pycuda(gpu),
        "cuda.bindings.driver": cuda_bindings(gpu),
    }
    modules = {name: ModuleType(name) for name in members}
    for name, module in modules.items():
        vars(module).update(members[name])
    return modules


@contextlib.contextmanager
def installed(version="10.3.0", library="pycuda", gpu=None):
    """Gives the GPU. At the end there must be no violation, and all of its memory must be free."""
    gpu = gpu or Gpu()
    with pytest.MonkeyPatch.context() as patch:
        for name, module in _modules(gpu, version).items():
            patch.setitem(sys.modules, name, module if name in ("tensorrt", LIBRARIES[library]) else None)
        # The machine's own driver, or the lack of one, has no say.
        patch.setattr(devices, "query_driver", gpu.query_driver)
        yield gpu
        gpu.wait_until_released()
    assert gpu.problems() == []


def environment():
    """The variables under which another process imports the double."""
    here = Path(__file__).resolve().parent
    paths = [here / "site", here.parent.parent, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


@functools.cache
def modules_of_this_process():
    gpu = Gpu()

    @atexit.register
    def fail_on_violations():
        if gpu.violations or gpu.pushed:
            print(f"the TensorRT double was misused: {gpu.problems()}", file=sys.stderr, flush=True)
            os._exit(70)

    return _modules(gpu, "10.3.0")
