"""The file in which one sink's undelivered records wait."""

import contextlib
import logging
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from splitwire_edge.daemon.database import Database, StateError, is_damage

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SCHEMA = """CREATE TABLE records (
    number INTEGER PRIMARY KEY, kind TEXT NOT NULL, camera BLOB NOT NULL, payload BLOB NOT NULL)"""


class Message(NamedTuple):
    # Counts up without gaps, for each sink.
    number: int
    kind: str
    camera: str
    # JSON, on one line.
    payload: bytes
    # Whether it may exist nowhere else once it is delivered.
    is_durable: bool


class Outbox:
    """For one thread at a time. Methods raise sqlite3.Error, which goes to `recover`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        """Raises StateError."""
        self.path = path
        self._database = Database(path, _SCHEMA, FORMAT_VERSION, max_bytes)
        # The numbers that it held at the start, and how many more a lower bound has cost.
        self.found, self.evicted_at_start = range(1, 1), 0
        try:
            self.evicted_at_start = len(self._database.shrink(self._evict))
            query = "SELECT (SELECT min(number) FROM records), (SELECT max(number) FROM records)"
            first, last = self._database.connection.execute(query).fetchone()
            if first is not None:
                self.found = range(first, last + 1)
        except sqlite3.Error as error:
            if not self.recover(error):
                self.close()
                raise StateError(
                    f"cannot use {path}: {error}. Give state_dir a folder that is writable and has room."
                ) from error

    def write(self, messages: Sequence[Message], ended: int, may_evict_for_disk: bool) -> int:
        """Also deletes those up to `ended`. Returns the highest number that was evicted, or 0."""
        rows = [(m.number, m.kind, m.camera.encode(errors="surrogatepass"), m.payload) for m in messages]

        def change() -> None:
            self._database.connection.execute("DELETE FROM records WHERE number <= ?", (ended,))
            self._database.connection.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", rows)

        return max(self._database.write(change, self._evict, for_disk=may_evict_for_disk), default=0)

    def read(self, after: int, limit: int) -> list[Message]:
        query = "SELECT * FROM records WHERE number > ? ORDER BY number LIMIT ?"
        return [
            Message(number, kind, camera.decode(errors="surrogatepass"), payload, is_durable=True)
            for number, kind, camera, payload in self._database.connection.execute(query, (after, limit))
        ]

    def recover(self, error: sqlite3.Error) -> bool:
        """Whether the file was damaged, and an empty one has taken its place."""
        if not is_damage(error):
            return False
        try:
            self._database.start_anew(error)
        except (sqlite3.Error, OSError):
            return False
        return True

    def close(self) -> None:
        self._database.close()

    def _evict(self, count: int) -> list[int]:
        connection = self._database.connection
        rows = connection.execute("SELECT number FROM records ORDER BY number LIMIT ?", (count,)).fetchall()
        if rows:
            connection.execute("DELETE FROM records WHERE number <= ?", rows[-1])
        return [number for (number,) in rows]


def clear_away(path: Path) -> None:
    """Deletes the outbox of a sink that is no longer configured, unless records would go with it."""
    with contextlib.suppress(StateError, OSError):
        outbox = Outbox(path, max_bytes=path.stat().st_size)
        outbox.close()
        if not outbox.found:
            path.unlink()
            path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
            return
    logger.warning(
        "%s holds the records of a sink that is no longer configured. "
        "Configure it again to have them delivered, or delete the file.",
        path,
    )
