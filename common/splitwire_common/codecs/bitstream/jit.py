"""How the kernels are compiled. They allocate nothing, so they do without numba's reference counting."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])

_compile: Any = numba.njit
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# Casts for compiled code, where all of these are plain integers. An unsigned index spares the test for a
# negative one, and 32 bits let the compiler use wider vectors.
int32 = cast(Callable[[int], int], np.int32)
int64 = cast(Callable[[int], int], np.int64)
uint32 = cast(Callable[[int], int], np.uint32)
unsigned = cast(Callable[[int], int], np.uint64)

_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]


def kernel(function: _Function) -> _Function:
    """Called from Python. It releases the GIL, and is cached on disk if any folder allows that."""
    # numba notices changes only to the kernel's own file, and would load stale code after an upgrade.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return cast(_Function, _compile(function, nogil=True, cache=True, **_OPTIONS))
    except RuntimeError:
        # Neither the install folder nor the user's cache can be written.
        return cast(_Function, _compile(function, nogil=True, **_OPTIONS))


def routine(function: _Function) -> _Function:
    """Called from compiled code only."""
    return cast(_Function, _compile(function, no_cpython_wrapper=True, **_OPTIONS))


def inline(function: _Function) -> _Function:
    """A routine for inner loops."""
    return cast(_Function, _compile(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))
