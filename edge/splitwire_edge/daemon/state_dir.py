"""The claim on a state folder."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from splitwire_edge.daemon.database import StateError


@contextlib.contextmanager
def claimed(state_dir: Path) -> Iterator[None]:
    """Two daemons would replay each other's frames. The lock ends with the process, however that ends."""
    with contextlib.ExitStack() as stack:
        try:
            # It holds pictures, and tensors that pictures can be made from.
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((state_dir / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(
                f"another daemon uses {state_dir}. Stop it, or give this one its own state_dir."
            ) from None
        except OSError as error:
            raise StateError(
                f"cannot use {state_dir}: {error.strerror}. Give state_dir a folder that is writable."
            ) from error
        yield
