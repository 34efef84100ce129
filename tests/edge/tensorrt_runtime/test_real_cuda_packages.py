"""Our calls through the real PyCUDA and cuda-bindings, down to a driver that checks what arrives."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tensorrt_double
from tests.assets import unavailable

ROUND_TRIP = """
import ctypes, sys
sys.modules[sys.argv[1]] = None
from splitwire_edge.tensorrt.devices import open_device

device = open_device(0)
with device.current():
    buffer, event = device.allocate(8), device.new_event()
    buffer.host[:] = range(8)
    device.upload(buffer, 6)
    on_the_gpu = list(ctypes.string_at(buffer.address, 6))
    buffer.host[:] = 9
    device.download(buffer, 4)
    device.record(event)
    device.wait(event)
    device.drain()
    print(device.library, device.gpu, type(device.stream).__name__, on_the_gpu, buffer.host.tolist())
device.close()
print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "outstanding").value)
"""


@pytest.mark.parametrize(("library", "hidden"), [("pycuda", "cuda"), ("cuda-bindings", "pycuda")])
def test_bytes_go_there_and_back_and_everything_is_undone(library, hidden, tmp_path):
    if library == "pycuda" and not importlib.util.find_spec("pycuda"):
        pytest.skip("PyCUDA is not installed; it builds only where the CUDA toolkit is")
    if library == "cuda-bindings" and not importlib.util.find_spec("cuda"):
        unavailable("cuda-bindings is not installed")
    source, driver = Path(tensorrt_double.__file__).with_name("libcuda.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    # PyCUDA links to many more functions than it calls here.
    lazily = "import os, sys; sys.setdlopenflags(os.RTLD_LAZY)"
    result = subprocess.run(
        [sys.executable, "-c", lazily + ROUND_TRIP, hidden],
        env=os.environ | {"LD_LIBRARY_PATH": paths},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        f"{library} Orin (sm_87) int [0, 1, 2, 3, 4, 5] [0, 1, 2, 3, 9, 9, 9, 9]",
        "0",
    ]
