"""An edge's tie to one model on one server."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from splitwire_common.bundle import Bundle
from splitwire_common.codecs import resolve_level
from splitwire_common.errors import UsageError
from splitwire_common.files import FileStore
from splitwire_common.progress import Progress, no_progress
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import inference_pb2_grpc as rpc
from splitwire_common.wire.settings import KEEPALIVE, Keepalive, split_address
from splitwire_edge.cache import FileCache
from splitwire_edge.channels import Credentials, new_stub, open_channel
from splitwire_edge.fetch import Fetcher, ModelVersion
from splitwire_edge.pipeline import Pipeline
from splitwire_edge.runtime_choice import EDGE_RUNTIMES
from splitwire_edge.tensorrt.settings import EngineSettings
from splitwire_edge.uplink import Uplink


@dataclass(frozen=True)
class ConnectionConfig:
    address: str
    model: str
    # A local copy of the bundle. With one, nothing is downloaded and no other version is accepted.
    bundle: Path | None
    codec: str | None
    level: int | None
    runtime: str
    runtime_options: RuntimeOptions
    timeout_s: float
    connect_timeout_s: float
    window: int
    cache_dir: Path
    keepalive: Keepalive = KEEPALIVE
    progress: Progress = no_progress
    precision: str = "fp32"
    credentials: Credentials = field(default_factory=Credentials)

    @property
    def engine_settings(self) -> EngineSettings:
        return EngineSettings(self.precision, self.cache_dir, self.progress)

    def __post_init__(self) -> None:
        split_address(self.address)
        if self.window < 1:
            raise UsageError(f"window must be at least 1, not {self.window}")
        if self.runtime not in EDGE_RUNTIMES:
            raise UsageError(f"the edge runtime is one of {', '.join(EDGE_RUNTIMES)}, not {self.runtime!r}")
        if self.engine_settings.precision != "fp32" and self.runtime == "onnxruntime":
            raise UsageError(
                f"the precision {self.precision} needs the edge runtime tensorrt, not onnxruntime"
            )
        for name, seconds in (("timeout_s", self.timeout_s), ("connect_timeout_s", self.connect_timeout_s)):
            if not 0 < seconds < 1e6:
                raise UsageError(
                    f"{name} must be a positive number of seconds below a million, not {seconds}"
                )


class Connection:
    """Lives on one event loop. Once the server refuses its bundle, the next use fetches the model anew."""

    def __init__(self, config: ConnectionConfig) -> None:
        self._config = config
        self._level = config.level
        self._channel: grpc.aio.Channel | None = None
        self._pipeline: Pipeline | None = None
        self._opening: asyncio.Task[Pipeline] | None = None
        self._is_closed = False

    @property
    def level(self) -> int | None:
        """For frames that name none. Any thread may set it; it is checked once the model is known."""
        return self._level

    @level.setter
    def level(self, level: int | None) -> None:
        if pipeline := self.ready_pipeline:
            pipeline.top.resolve_level(level)
        self._level = level

    @property
    def is_active(self) -> bool:
        return self._opening is not None and not self._is_closed

    @property
    def ready_pipeline(self) -> Pipeline | None:
        """May be read from any thread."""
        pipeline = self._pipeline
        return pipeline if pipeline and not pipeline.uplink.failure else None

    async def pipeline(self) -> Pipeline:
        self._check_open()
        if pipeline := self.ready_pipeline:
            return pipeline
        # All callers wait for the same attempt, and one that leaves does not cancel it for the others.
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        opening = self._opening
        await asyncio.wait([opening])
        self._check_open()
        return opening.result()

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._opening:
            self._opening.cancel()
            await asyncio.wait([self._opening])
        await self._drop_pipeline()
        if self._channel:
            await self._channel.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("the client is closed")

    async def _drop_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            await pipeline.close()

    async def _open(self) -> Pipeline:
        config = self._config
        await self._drop_pipeline()
        self._channel = self._channel or open_channel(config.address, config.credentials, config.keepalive)
        stub = new_stub(self._channel, config.credentials)
        if config.bundle:
            with Bundle(config.bundle) as bundle:
                version = ModelVersion(config.model or bundle.name, bundle.digest, bundle.manifest)
                return await self._start(stub, version, bundle)
        cache = FileCache(config.cache_dir)
        fetcher = Fetcher(
            stub, config.address, cache, config.connect_timeout_s, config.timeout_s, config.progress
        )
        version = await fetcher.model(config.model)
        await fetcher.files(version, version.manifest.routes[self._route_index(version)].edge_files)
        return await self._start(stub, version, cache)

    async def _start(self, stub: rpc.SplitInferenceStub, version: ModelVersion, store: FileStore) -> Pipeline:
        config = self._config
        route_index = self._route_index(version)
        async with contextlib.AsyncExitStack() as on_failure:
            hello = pb.Hello(digest=version.digest, model_name=version.name)
            uplink = Uplink(stub, config.address, hello, config.timeout_s)
            on_failure.push_async_callback(uplink.close)
            pipeline = Pipeline(version, route_index, uplink, config.window)
            on_failure.push_async_callback(pipeline.close)
            await pipeline.top.open(store, config.runtime, config.runtime_options, config.engine_settings)
            await uplink.wait_until_open(config.connect_timeout_s)
            on_failure.pop_all()
        self._pipeline = pipeline
        return pipeline

    def _route_index(self, version: ModelVersion) -> int:
        index = version.manifest.route_index(self._config.codec)
        resolve_level(version.manifest.routes[index], self._level)
        return index
