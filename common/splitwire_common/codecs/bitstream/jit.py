"""How the kernels are compiled. They allocate nothing, so they do without numba's reference counting."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache

logger = logging.getLogger(__name__)

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NO_CACHE = "so every start compiles the fitted codec anew; set NUMBA_CACHE_DIR to a writable folder"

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


class _ForgivingCache(FunctionCache):
    """A power cut or a full disk costs a compilation. numba's own cache would fail every start."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        base: Any = super()
        try:
            # The public method first loads all of numba's compiler and SciPy's BLAS, which take 40 MB.
            compiled = getattr(base, "_load_overload", base.load_overload)(signature, context)
        # Unpickling a damaged file can raise anything.
        except Exception as error:
            logger.warning("the compiled codec in %s is damaged (%r)", self.cache_path, error)
            compiled = None
            with contextlib.suppress(OSError):
                base.flush()
        if compiled is None:
            _say_once(
                logging.INFO, "compiling the fitted codec, once for this installation; it can take a minute"
            )
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        base: Any = super()
        try:
            base.save_overload(signature, compiled)
        except OSError as error:
            _say_once(logging.WARNING, f"cannot write to {self.cache_path} ({error.strerror}), {_NO_CACHE}")


def kernel(function: _Function) -> _Function:
    """Called from Python. It releases the GIL, and is cached on disk if any folder allows that."""
    # numba notices changes only to the kernel's own file, and would load stale code after an upgrade.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    dispatcher = _compile(function, nogil=True, **_OPTIONS)
    try:
        dispatcher._cache = cast(Any, _ForgivingCache)(function)
    except RuntimeError:
        _say_once(
            logging.WARNING, f"neither the package's folder nor the user's cache is writable, {_NO_CACHE}"
        )
    return cast(_Function, dispatcher)


@functools.cache
def _say_once(level: int, message: str) -> None:
    logger.log(level, message)


def routine(function: _Function) -> _Function:
    """Called from compiled code only."""
    return cast(_Function, _compile(function, no_cpython_wrapper=True, **_OPTIONS))


def inline(function: _Function) -> _Function:
    """A routine for inner loops."""
    return cast(_Function, _compile(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))
