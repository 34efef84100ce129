"""The edge's copies of bundle files, each named by its SHA-256 and checked whenever it is read."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Container
from pathlib import Path

import platformdirs

from splitwire_common.errors import BundleError
from splitwire_common.files import atomic_write, sha256_of

logger = logging.getLogger(__name__)


def default_cache_dir() -> Path:
    return Path(os.environ.get("SPLITWIRE_CACHE_DIR") or platformdirs.user_cache_dir("splitwire"))


def is_sha256(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{64}", text) is not None


class FileCache:
    """Several processes may share the folder."""

    def __init__(self, folder: Path, setting: str = "SPLITWIRE_CACHE_DIR") -> None:
        self._folder, self._setting = folder, setting

    def get(self, sha256: str) -> bytes | None:
        """None if the file is absent or damaged; either way it has to be fetched."""
        path = self._folder / "files" / sha256
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if sha256_of(content) != sha256:
            logger.warning("the cached file %s is damaged, and will be downloaded again", path)
            return None
        return content

    def read(self, sha256: str) -> bytes:
        if (content := self.get(sha256)) is None:
            raise BundleError(
                f"file {sha256[:12]} has just vanished from the cache {self._folder}; try again"
            )
        return content

    def put(self, sha256: str, content: bytes) -> None:
        if sha256_of(content) != sha256:
            raise BundleError(f"the download of file {sha256[:12]} does not match its SHA-256; try again")
        self._write(self._folder / "files" / sha256, content)

    def keep_only(self, sha256s: Container[str]) -> None:
        """For a cache that no other process uses."""
        with contextlib.suppress(OSError):
            for path in (self._folder / "files").iterdir():
                if path.name not in sha256s:
                    path.unlink()

    def free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self._folder).free
        except OSError:
            return 0

    def last_digest(self, address: str, model: str) -> str:
        """The bundle that this server last had under this name, or an empty string."""
        try:
            digest = self._pointer(address, model).read_bytes().decode(errors="replace")
        except OSError:
            return ""
        return digest if is_sha256(digest) else ""

    def remember_digest(self, address: str, model: str, digest: str) -> None:
        self._write(self._pointer(address, model), digest.encode())

    def _pointer(self, address: str, model: str) -> Path:
        return self._folder / "models" / sha256_of(f"{address}/{model}".encode())

    def _write(self, path: Path, content: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(content)
        except OSError as error:
            raise BundleError(
                f"cannot write to the cache {self._folder}: {error.strerror}. "
                f"Set {self._setting} to a folder that is writable and has room."
            ) from error
