"""Changes to a token file. Each is atomic, waits for any other, and keeps comments, mode and owner."""

import contextlib
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from splitwire_cloud.security.token_format import DEVICE, HEADER, TokenText, hash_of, parse, read_content
from splitwire_common.errors import SplitwireError, UsageError
from splitwire_common.files import atomic_write

# It lets a secret scanner find a token, and keeps a token from starting with a dash.
_PREFIX = "swt_"


def read_tokens(path: Path) -> TokenText:
    return parse(read_content(path), path)


def add_token(path: Path, device: str) -> str:
    """Gives the token, of which no copy is kept. The device's other tokens stay valid."""
    if not re.fullmatch(DEVICE, device):
        raise UsageError(
            "a device's name has up to 128 ASCII letters, digits and ._:@/- and starts with a letter or "
            f"digit, unlike {device!r}"
        )
    token = _PREFIX + secrets.token_urlsafe(32)
    with _editing(path) as target:
        text = read_tokens(path) if target.exists() else parse(b"", path)
        if text.bad_lines and not text.entries:
            raise UsageError(f"{text.describe_bad_lines(path)}; mend it, or name another file")
        added = f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        _write(target, [*(text.lines or [HEADER]), f"{device} sha256:{hash_of(token)} {added}"])
    return token


def revoke_tokens(path: Path, device: str, keep_newest: bool = False) -> int:
    """Gives how many tokens were revoked. The newest is the one on the device's last line."""
    read_content(path)  # Before a lock is left beside a mistyped name.
    with _editing(path) as target:
        text = read_tokens(path)
        hashes = [entry.sha256 for entry in text.entries if entry.device == device]
        if not hashes:
            raise SplitwireError(f"{path} has no token of {device!r}; `splitwire token list` names devices")
        revoked = set(hashes) - ({hashes[-1]} if keep_newest else set())
        # By hash, so that a line that was copied under another name goes too.
        dropped = {entry.line for entry in text.entries if entry.sha256 in revoked}
        _write(target, [line for number, line in enumerate(text.lines, 1) if number not in dropped])
    return len(revoked)


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Path]:
    """Gives the file behind any link. The lock is a file of its own, since this one is replaced."""
    target = Path(os.path.realpath(path))
    try:
        lock = os.open(target.parent / f".{target.name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _wait_for(lock)
            yield target
        finally:
            os.close(lock)
    except OSError as error:
        raise SplitwireError(
            f"cannot change {path}: {error.strerror}. Its folder must exist, and both must be yours to write."
        ) from error


def _wait_for(lock: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(lock, msvcrt.LK_LOCK, 1)
    else:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX)


def _write(path: Path, lines: Sequence[str]) -> None:
    old = path.stat() if path.exists() else None
    with atomic_write(path) as file:
        # After an edit by root, the server's own user must still be able to read the file.
        if old and sys.platform != "win32":
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
        Path(file.name).chmod(stat.S_IMODE(old.st_mode) if old else 0o600)
        file.write("".join(f"{line}\n" for line in lines).encode())
