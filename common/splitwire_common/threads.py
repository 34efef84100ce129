"""Threads with stacks that native libraries cannot overflow."""

import contextlib
import threading
from collections.abc import Iterator

# cuDNN has overflowed the stacks that host servers give their threads. Only the pages in use cost memory.
STACK_BYTES = 64 * 2**20

# Re-entrant, because the garbage collector may close a forgotten client at any point.
_lock = threading.RLock()


@contextlib.contextmanager
def large_stacks() -> Iterator[None]:
    """For the threads that start inside. The setting is the whole process's, so the host's is put back."""
    with _lock:
        before = threading.stack_size(STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(before)
