"""The tokens that a running server accepts: those that its file has now, and no others."""

import logging
import time
from pathlib import Path

from splitwire_cloud.security.token_format import hash_of, parse, read_content
from splitwire_common.errors import UsageError

logger = logging.getLogger(__name__)

# An editor empties or moves the file for a moment as it saves, which must not throw the fleet out.
SETTLE_S = 0.2


class Tokens:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        content = read_content(path)
        # The content, or why there is none.
        self._seen: bytes | str = content
        self._devices = self._devices_in(content)
        self.is_readable = True

    def device_with(self, token: str) -> str | None:
        # The look-up's timing can tell only of the hash, from which no token follows.
        return self._devices.get(hash_of(token))

    def refresh(self) -> bool:
        """Blocks, and says whether anything has changed. With no readable file, no token is valid."""
        if self._look() == self._seen:
            return False
        time.sleep(SETTLE_S)
        previous, self._seen = self._seen, self._look()
        if self._seen == previous:
            return False
        try:
            if isinstance(self._seen, str):
                raise UsageError(self._seen)
            self._devices = self._devices_in(self._seen)
            self.is_readable = True
        except UsageError as error:
            self.is_readable, self._devices = False, {}
            logger.error("every device is refused until this is mended: %s", error)
        return True

    def _look(self) -> bytes | str:
        stamp = self._current_stamp()
        try:
            content = read_content(self._path)
        except UsageError as error:
            # A flood of connections can use up the file descriptors, and has then revoked nothing.
            return self._seen if stamp and stamp == self._stamp else str(error)
        # Only a stamp whose content is in force may vouch for it later.
        self._stamp = stamp if content == self._seen else None
        return content

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _devices_in(self, content: bytes) -> dict[str, str]:
        text = parse(content, self._path)
        if text.bad_lines and not text.entries:
            raise UsageError(text.describe_bad_lines(self._path))
        if text.bad_lines:
            logger.warning("%s, and admits nobody", text.describe_bad_lines(self._path))
        devices = {entry.sha256: entry.device for entry in text.entries}
        level = logging.INFO if devices else logging.WARNING
        logger.log(level, "devices with a token in %s: %d", self._path, len(set(devices.values())))
        return devices
