"""The cameras that run and the models that they need, as the config lists them."""

import asyncio
import logging
from collections.abc import Callable

from splitwire_edge.daemon.cameras import Camera, new_camera
from splitwire_edge.daemon.config import Config
from splitwire_edge.daemon.model_store import ModelStore
from splitwire_edge.daemon.models import ModelKeeper
from splitwire_edge.daemon.parts import Parts
from splitwire_edge.daemon.waiting import Tasks

logger = logging.getLogger(__name__)


class Roster:
    def __init__(self, config: Config, parts: Parts, on_crash: Callable[[BaseException], None]) -> None:
        self._config, self._parts, self._tasks = config, parts, Tasks(on_crash)
        self._store = ModelStore(config.state_dir / "models")
        self.cameras: dict[str, Camera] = {}
        self.keepers: dict[str, ModelKeeper] = {}
        self._running: dict[Camera | ModelKeeper, asyncio.Task[None]] = {}

    @property
    def have_all_ended(self) -> bool:
        return all(self._running[camera].done() for camera in self.cameras.values())

    def running_digests(self) -> set[str]:
        return {digest for keeper in self.keepers.values() for digest in keeper.digests}

    async def apply(self, config: Config) -> None:
        """Cameras whose settings are the same are not disturbed."""
        wanted = {camera.name: (camera, camera.model or config.model or "") for camera in config.cameras}
        current = {name: (camera.config, camera.keeper.wanted) for name, camera in self.cameras.items()}
        await self._stop([self.cameras.pop(name) for name in current if current[name] != wanted.get(name)])
        for name in current.keys() - wanted.keys():
            self._parts.reporter.camera_is_gone(name)
        self._parts.reporter.use_filters_of(config.cameras)
        for name, (camera, model) in wanted.items():
            if model not in self.keepers:
                keeper = ModelKeeper(model, self._config, self._parts.link, self._store, self._parts.changes)
                self._start(self.keepers.setdefault(model, keeper))
            if name not in self.cameras:
                self._start(
                    self.cameras.setdefault(name, new_camera(camera, self.keepers[model], self._parts))
                )
        self.cameras = {name: self.cameras[name] for name in wanted}
        unused = self.keepers.keys() - {model for _, model in wanted.values()}
        await self._stop([self.keepers.pop(model) for model in unused])

    async def stop_cameras(self) -> None:
        await self._stop(list(self.cameras.values()))

    async def stop_models(self) -> None:
        await self._stop(list(self.keepers.values()))

    def _start(self, part: Camera | ModelKeeper) -> None:
        self._running[part] = self._tasks.start(part.run())
        self._running[part].add_done_callback(lambda _: self._parts.changes.notify())

    async def _stop(self, parts: list[Camera] | list[ModelKeeper]) -> None:
        await self._tasks.cancel([self._running.pop(part) for part in parts])
