"""The files that are being downloaded. A fleet fetches a new version at once, and some of it slowly."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from splitwire_common.bundle import Bundle


@dataclass
class _File:
    holders: int = 0
    content: bytes | None = None
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


class SharedFiles:
    """Each is in memory once, for as long as any download holds it."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    @contextlib.asynccontextmanager
    async def holding(self, bundle: Bundle, sha256: str) -> AsyncIterator[bytes]:
        """Raises BundleError if the bundle has been closed."""
        file = self._files.setdefault(sha256, _File())
        file.holders += 1
        try:
            async with file.reading:
                if file.content is None:
                    file.content = await asyncio.to_thread(bundle.read, sha256)
            yield file.content
        finally:
            file.holders -= 1
            if not file.holders:
                del self._files[sha256]
