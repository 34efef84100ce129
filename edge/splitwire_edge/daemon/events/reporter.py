"""Turns results into event records. A thread of its own does all that blocks: pictures and saving."""

import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from splitwire_common.detections import Detections
from splitwire_common.limits import MEGABYTE
from splitwire_common.tensors import Array
from splitwire_edge.daemon.config import EventsConfig
from splitwire_edge.daemon.events.scene import Scene
from splitwire_edge.daemon.events.snapshots import Snapshots
from splitwire_edge.daemon.events.state import StateFile, plain
from splitwire_edge.daemon.results import FrameInfo, FrameResult
from splitwire_edge.daemon.trouble import Trouble

# Each holds a whole frame in memory.
MAX_WAITING_PICTURES = 8
# Reached only if the disk hangs. Further records then overtake, rather than pile up.
_MAX_WAITING_BATCHES = 1000
_PUBLISH_TIMEOUT_S = 5


class _Picture(NamedTuple):
    info: FrameInfo
    rgb: Callable[[], Array]
    newcomers: Detections
    records: list[dict[str, Any]]


class _Batch(NamedTuple):
    camera: str
    records: list[dict[str, Any]]
    picture: _Picture | None = None


class Events:
    def __init__(
        self, config: EventsConfig, state_dir: Path, publish: Callable[[str, dict[str, Any]], Future[None]]
    ) -> None:
        """`publish` gets the camera and the record, on any thread. Raises StateError."""
        self._config, self._publish = config, publish
        self._state = StateFile(state_dir / "events")
        self._scenes = self._state.load()
        self._snapshots = Snapshots(state_dir / "snapshots", int(config.snapshots_mb * MEGABYTE))
        self._trouble = Trouble("events")
        self._changed = threading.Condition()
        self._batches: deque[_Batch] = deque()
        self._waiting_pictures = 0
        self._is_unsaved = self._is_closed = False
        self._under_way: list[Future[None]] = []
        self._thread = threading.Thread(target=self._run, name="events", daemon=True)
        self._thread.start()

    def observe(self, result: FrameResult, rgb: Callable[[], Array] | None) -> None:
        """Never blocks. `rgb` is called later, on another thread, and only if something has appeared."""
        found, camera = result.outcome, result.info.camera
        # A frame that failed says nothing about the scene.
        if not isinstance(found, Detections):
            return
        with self._changed:
            scene = self._scenes.get(camera) or self._scenes.setdefault(camera, Scene())
            before = _worth_saving(scene)
            changes = scene.update(result, found, self._config)
            if changes or _worth_saving(scene) != before:
                self._is_unsaved = True
                self._changed.notify()
            if not changes:
                return
            records = [track.record(event, camera) for event, track in changes]
            new = {
                track.last.row: record
                for (event, track), record in zip(changes, records, strict=True)
                if event == "appeared" and track.last.frame_id == result.info.id
            }
            picture = None
            if new and rgb and self._config.snapshots_mb:
                picture = _Picture(result.info, rgb, found[sorted(new)], list(new.values()))
            self._enqueue(_Batch(camera, records, picture))

    def end(self, camera: str) -> None:
        """Forgets the camera's objects. Those that its last frames showed get no "left"."""
        with self._changed:
            if scene := self._scenes.pop(camera, None):
                self._is_unsaved = True
                self._enqueue(_Batch(camera, [track.record(event, camera) for event, track in scene.end()]))

    def close(self) -> None:
        """Blocks until all is published and saved, so the sinks must close after it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, batch: _Batch) -> None:
        if batch.picture and self._waiting_pictures >= MAX_WAITING_PICTURES:
            self._snapshots.trouble.report("objects appear faster than pictures are saved, so some get none")
            batch = batch._replace(picture=None)
        if len(self._batches) >= _MAX_WAITING_BATCHES:
            for record in batch.records:
                self._publish(batch.camera, record)
            return
        self._waiting_pictures += batch.picture is not None
        self._batches.append(batch)
        self._changed.notify()

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            with self._changed:
                while not (self._batches or self._is_closed or self._save_in_s() == 0):
                    self._changed.wait(self._save_in_s())
                is_last_round = self._is_closed
            try:
                self._send_waiting()
                if is_last_round or self._save_in_s() == 0:
                    self._save()
            except Exception as error:
                # Nobody is there to start the thread again.
                self._trouble.report(f"unexpected {type(error).__name__}. Please report this bug.", error)

    def _save_in_s(self) -> float | None:
        return max(0, self._state.next_save_at - time.monotonic()) if self._is_unsaved else None

    def _send_waiting(self) -> None:
        for _ in range(len(self._batches)):
            camera, records, picture = self._batches.popleft()
            if picture:
                path = self._snapshots.save(picture.info, picture.rgb, picture.newcomers)
                for record in picture.records:
                    record["snapshot"] = path and str(path)
                with self._changed:
                    self._waiting_pictures -= 1
            self._under_way = [future for future in self._under_way if not future.done()]
            self._under_way += [self._publish(camera, record) for record in records]

    def _save(self) -> None:
        with self._changed:
            self._is_unsaved = False
            scenes = dict(self._scenes)
        cameras = {}
        for camera, scene in scenes.items():
            # One at a time, so that `observe` never waits long.
            with self._changed:
                cameras[camera] = plain(scene)
        # The file must not know of an event that a crash could still lose: a repeat is the lesser harm.
        self._send_waiting()
        concurrent.futures.wait(self._under_way, _PUBLISH_TIMEOUT_S)
        if not self._state.save(cameras):
            self._is_unsaved = True


def _worth_saving(scene: Scene) -> tuple[int, int]:
    """Changes that make no event yet: an object comes to rest, or one is found in replayed frames."""
    return (
        sum(track.home is not None for track in scene.live.tracks),
        sum(track.confirmed is not None for track in scene.late.tracks),
    )
