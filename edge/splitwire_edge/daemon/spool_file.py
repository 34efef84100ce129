"""The spool's format: encoded frames that wait for the link, and how far each camera has come."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic

from splitwire_common.preprocess import Placement
from splitwire_edge.daemon.database import Database
from splitwire_edge.daemon.results import FrameInfo

T = TypeVar("T")

FORMAT_VERSION = 1
# The spool leaves this much of its disk to the sinks, without which its frames could not leave it.
_FREE_SHARE, _FREE_BYTES = 0.25, 100_000_000
_SCHEMA = """
    CREATE TABLE frames (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        digest TEXT NOT NULL,
        origin TEXT NOT NULL,
        details TEXT NOT NULL,
        message BLOB NOT NULL
    );
    CREATE INDEX frames_by_digest ON frames (digest);
    CREATE INDEX frames_by_origin ON frames (origin);
    CREATE TABLE models (digest TEXT PRIMARY KEY, name TEXT NOT NULL, labels TEXT NOT NULL);
    CREATE TABLE progress (camera TEXT PRIMARY KEY, origin TEXT NOT NULL, next_frame INTEGER NOT NULL)
"""
# The origin of frames that cannot be read again.
LIVE = ""


class ModelInfo(NamedTuple):
    name: str
    digest: str
    labels: tuple[str, ...]


@dataclass(frozen=True)
class SpooledFrame:
    """All that its result needs, so that it outlives the model's files."""

    info: FrameInfo
    # LIVE, or what tells a camera's file or folder from any other.
    origin: str
    model: ModelInfo
    route: str
    level: int
    placement: Placement
    timings_ms: dict[str, float]
    # A Frame of the protocol: a key frame, in no chain.
    message: bytes


_CHECK = pydantic.TypeAdapter(SpooledFrame)


class DamagedFrameError(Exception):
    """It has been removed. The argument is its camera, if that could be read."""


class Group(NamedTuple):
    digest: str
    origin: str


class Place(NamedTuple):
    origin: str
    next_frame: int


class SpoolFile:
    """For one thread at a time. Its methods raise sqlite3.Error."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.database = Database(path, _SCHEMA, FORMAT_VERSION, max_bytes)
        # The frames that are being replayed, which are neither evicted nor handed out again.
        self.taken: set[str] = set()
        self.recount()

    def recount(self) -> None:
        query = "SELECT digest, origin, count(*) FROM frames GROUP BY 1, 2 ORDER BY min(position)"
        self.counts = collections.Counter({Group(*row[:2]): row[2] for row in self._rows(query)})
        self._models: dict[str, ModelInfo] = {}
        for digest, name, labels in self._rows("SELECT digest, name, labels FROM models"):
            with contextlib.suppress(ValueError, TypeError):
                self._models[digest] = ModelInfo(name, digest, tuple(json.loads(labels)))

    def shrink(self) -> list[str]:
        """After the bound was lowered. Gives the camera of each evicted frame."""
        return self._uncount(self.database.shrink(self._evict))

    def can_grow(self) -> bool:
        self.database.try_writing()
        return self.database.leave_free(_FREE_SHARE, _FREE_BYTES)

    def add(self, frames: Sequence[SpooledFrame], *, evicting: bool) -> list[str]:
        """Gives the camera of each evicted frame."""
        added: list[SpooledFrame] = []

        def insert() -> None:
            added.clear()
            for frame in frames:
                name, digest, labels = frame.model
                if digest not in self._models:
                    self._rows("REPLACE INTO models VALUES (?, ?, ?)", digest, name, json.dumps(labels))
                row = frame.info.id, digest, frame.origin, _details(frame), frame.message
                query = "INSERT OR IGNORE INTO frames VALUES (NULL, ?, ?, ?, ?, ?)"
                if self.database.connection.execute(query, row).rowcount:
                    added.append(frame)

        self.database.leave_free(_FREE_SHARE, _FREE_BYTES)
        evicted = self.database.write(insert, self._evict if evicting else lambda count: [])
        self._models |= {frame.model.digest: frame.model for frame in frames}
        self.counts.update(Group(frame.model.digest, frame.origin) for frame in added)
        return self._uncount(evicted)

    def take(self, digest: str) -> SpooledFrame | None:
        """The oldest of this model version, which stays until it is removed. Raises DamagedFrameError."""
        query = "SELECT position, id FROM frames WHERE digest = ? ORDER BY position LIMIT ?"
        rows = self._rows(query, digest, len(self.taken) + 1)
        position, frame_id = next((row for row in rows if row[1] not in self.taken), (None, ""))
        if position is None:
            return None
        query = "SELECT origin, details, message FROM frames WHERE position = ?"
        ((origin, text, message),) = self._rows(query, position)
        try:
            details = json.loads(text)
            details["info"]["id"] = frame_id
            details |= {"origin": origin, "model": self._models[digest], "message": message}
            frame = _CHECK.validate_python(details)
        # SQLite has no checksums, so worn flash shows only here.
        except (ValueError, LookupError, TypeError):
            self._rows("DELETE FROM frames WHERE position = ?", position)
            self.recount()
            raise DamagedFrameError(_detail(text, "camera", "")) from None
        self.taken.add(frame_id)
        return frame

    def settle(self, removed: Iterable[str], places: Mapping[str, Place | None]) -> None:
        removed, groups = list(removed), []
        with self.database.transaction():
            for frame_id in removed:
                groups += self._rows("SELECT digest, origin FROM frames WHERE id = ?", frame_id)
                self._rows("DELETE FROM frames WHERE id = ?", frame_id)
            for camera, place in places.items():
                self._set_place(camera, place)
        self.taken.difference_update(removed)
        self.counts -= collections.Counter(Group(*row) for row in groups)
        if not self.counts:
            self.database.release_unused_room()

    def place(self, camera: str) -> Place | None:
        rows = self._rows("SELECT origin, next_frame FROM progress WHERE camera = ?", camera)
        return Place(*rows[0]) if rows else None

    def frames_of(self, origin: str) -> set[int]:
        rows = self._rows("SELECT details FROM frames WHERE origin = ?", origin)
        return {_detail(text, "frame", 0) for (text,) in rows}

    def give_back(self, camera: str, origin: str) -> set[int]:
        """Removes a file's frames, and moves its camera back to the first of them."""
        with self.database.transaction():
            frames, place = self.frames_of(origin), self.place(camera)
            self._rows("DELETE FROM frames WHERE origin = ?", origin)
            if frames and place:
                self._set_place(camera, Place(origin, min(place.next_frame, *frames)))
        self.recount()
        return frames

    def _set_place(self, camera: str, place: Place | None) -> None:
        if place:
            self._rows("REPLACE INTO progress VALUES (?, ?, ?)", camera, *place)
        else:
            self._rows("DELETE FROM progress WHERE camera = ?", camera)

    def _evict(self, count: int) -> list[tuple[str, str]]:
        """Files drop nothing, so their frames stay."""
        query = "SELECT id, digest, details FROM frames WHERE origin = ? ORDER BY position LIMIT ?"
        rows = self._rows(query, LIVE, count + len(self.taken))
        oldest = [row for row in rows if row[0] not in self.taken][:count]
        for frame_id, _, _ in oldest:
            self._rows("DELETE FROM frames WHERE id = ?", frame_id)
        return [(digest, _detail(details, "camera", "")) for _, digest, details in oldest]

    def _uncount(self, evicted: Sequence[tuple[str, str]]) -> list[str]:
        self.counts -= collections.Counter(Group(digest, LIVE) for digest, _ in evicted)
        return [camera for _, camera in evicted]

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self.database.connection.execute(query, values).fetchall()


def _detail(text: str, key: str, otherwise: T) -> T:
    try:
        value = json.loads(text)["info"][key]
    except (ValueError, LookupError, TypeError):
        return otherwise
    return value if isinstance(value, type(otherwise)) else otherwise


def _details(frame: SpooledFrame) -> str:
    info = dataclasses.asdict(frame.info)
    del info["id"]
    details = {
        "info": info,
        "route": frame.route,
        "level": frame.level,
        "placement": dataclasses.asdict(frame.placement),
        "timings_ms": {stage: round(ms, 3) for stage, ms in frame.timings_ms.items()},
    }
    return json.dumps(details, separators=(",", ":"))
