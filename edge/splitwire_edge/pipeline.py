"""The way of a frame on the edge: prepare, top net, encode, uplink."""

import asyncio
import dataclasses
import functools
import time
from dataclasses import dataclass, field
from typing import Any

from splitwire_common.codecs import Codec, resolve_level
from splitwire_common.codecs.bitstream import History
from splitwire_common.detections import Detections
from splitwire_common.errors import ServerError, UsageError
from splitwire_common.files import FileStore
from splitwire_common.images import ChannelOrder, ImageLike, load_rgb
from splitwire_common.preprocess import Placement, preprocess
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.stage import RuntimeStage, Stage, Step
from splitwire_common.tensors import Array, Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages
from splitwire_edge.chains import Chain
from splitwire_edge.fetch import ModelVersion
from splitwire_edge.runtime_choice import open_edge_runtime
from splitwire_edge.tensorrt.settings import EngineSettings
from splitwire_edge.uplink import Chained, Reply, Uplink


@dataclass(frozen=True)
class PreparedFrame:
    """Holds no reference to the caller's picture, whose memory may be reused."""

    pixels: Array
    placement: Placement
    # 0 for a codec without levels.
    level: int
    started_at: float
    timings_ms: dict[str, float] = field(default_factory=dict)


class Pipeline:
    """One route of one bundle. Concurrent calls overlap, since each stage has its own thread."""

    def __init__(self, version: ModelVersion, route_index: int, uplink: Uplink, window: int) -> None:
        self.version, self.uplink = version, uplink
        self._route_index = route_index
        # Frames beyond it wait here, before they cost memory and before their time-out starts.
        self._window = asyncio.Semaphore(window)
        self._route = version.manifest.routes[route_index]
        self._top, self._encode = RuntimeStage("top"), Stage("encode")
        self._is_closed = False

    async def open(
        self, store: FileStore, runtime: str, options: RuntimeOptions, settings: EngineSettings
    ) -> None:
        def progress(task: str, done: int, total: int) -> None:
            # The process cannot exit while an engine is being built, and that takes minutes.
            if self._is_closed:
                raise UsageError("the client is closed")
            settings.progress(task, done, total)

        manifest, stoppable = self.version.manifest, dataclasses.replace(settings, progress=progress)
        self._codec = await self._encode.run(Codec, manifest, self._route, store)
        await self._top.open(
            lambda: open_edge_runtime(runtime, manifest, self._route, store, options, stoppable)
        )
        await self._encode.run(functools.partial(self._codec.warm_up, decoder=False))

    def resolve_level(self, level: int | None) -> int:
        return resolve_level(self._route, level)

    def prepare(self, image: ImageLike, channel_order: ChannelOrder, level: int | None) -> PreparedFrame:
        """Blocks, and may be called from any thread."""
        level = self.resolve_level(level)
        started_at = time.perf_counter()
        rgb = load_rgb(image, channel_order)
        loaded_at = time.perf_counter()
        pixels, placement = preprocess(rgb, self.version.manifest.spec.input)
        timings_ms = {
            "load": (loaded_at - started_at) * 1000,
            "resize": (time.perf_counter() - loaded_at) * 1000,
        }
        return PreparedFrame(pixels, placement, level, started_at, timings_ms)

    async def detect(
        self, frame: PreparedFrame, min_score: float | None, nms_iou: float | None, chain: Chain | None = None
    ) -> Detections:
        """A frame in a chain may be predicted from the one before it, if the codec can do that."""
        spec = self.version.manifest.spec
        if spec.head is None:
            raise UsageError(
                f"the spec of {self.version.name} has no head, so it finds no boxes; "
                "the SDK's `infer` returns its raw outputs"
            )
        result, wire_bytes = await self._send(
            frame, pb.Frame(min_score=min_score, nms_iou=nms_iou), "detections", chain
        )
        class_ids, scores, boxes = messages.detections_from_wire(result.detections)
        boxes = frame.placement.to_source(boxes)
        # A box that lay wholly in the padding has no area left.
        visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        landmarks = messages.landmarks_from_wire(result.detections)
        return Detections(
            class_ids=class_ids[visible],
            scores=scores[visible],
            boxes=boxes[visible],
            landmarks=None if landmarks is None else frame.placement.points_to_source(landmarks[visible]),
            class_names=spec.labels,
            width=frame.placement.source_width,
            height=frame.placement.source_height,
            route=self._route.name,
            level=frame.level or None,
            wire_bytes=wire_bytes,
            timings_ms=frame.timings_ms | {"total": (time.perf_counter() - frame.started_at) * 1000},
        )

    async def infer(self, frame: PreparedFrame) -> dict[str, Array]:
        result, _ = await self._send(frame, pb.Frame(raw=True), "tensors")
        return messages.tensors_from_wire(result.tensors)

    async def close(self) -> None:
        self._is_closed = True
        await self.uplink.close()
        self._top.close()
        self._encode.close()

    async def _send(
        self, frame: PreparedFrame, message: pb.Frame, outcome: str, chain: Chain | None = None
    ) -> tuple[pb.Result, int]:
        timings_ms = frame.timings_ms
        message.route = self._route_index
        # The default level costs no bytes.
        message.level = 0 if frame.level == self.resolve_level(None) else frame.level
        async with self._window:
            self.uplink.check()
            if chain and self._route.fit:
                reply = await self._send_chained(frame, message, chain)
            else:
                encode = functools.partial(self._parts, frame.level, None)
                message.parts.extend(await self._run_top(frame, (self._encode, encode)))
                reply = await self.uplink.send(message)
        if reply.result.HasField("error"):
            raise messages.error_from_wire(reply.result.error)
        if reply.result.WhichOneof("outcome") != outcome:
            raise ServerError(f"the server's reply holds no {outcome}")
        server_ms = messages.timings_from_wire(reply.result.timings)
        timings_ms["network"] = max(0.0, reply.round_trip_ms - sum(server_ms.values()))
        timings_ms.update(server_ms)
        return reply.result, reply.wire_bytes

    async def _send_chained(self, frame: PreparedFrame, message: pb.Frame, chain: Chain) -> Reply:
        top_outputs = await self._run_top(frame)

        def encode(history: History | None) -> list[pb.Part]:
            start = time.perf_counter()
            parts = self._parts(frame.level, history, top_outputs)
            earlier_ms = frame.timings_ms.get(self._encode.name, 0.0)
            frame.timings_ms[self._encode.name] = earlier_ms + (time.perf_counter() - start) * 1000
            return parts

        chained = Chained(chain, self._codec.new_history, lambda history: self._encode.run(encode, history))
        return await self.uplink.send(message, chained)

    async def _run_top(self, frame: PreparedFrame, *after: Step) -> Any:
        pixels = {self._route.top.inputs[0].name: frame.pixels}
        try:
            return await self._top.process(pixels, frame.timings_ms, after=after)
        except RuntimeError:
            self.uplink.check()  # Closing has ended the stages' threads.
            raise

    def _parts(self, level: int, history: History | None, top_outputs: Tensors) -> list[pb.Part]:
        parts = self._codec.encode(top_outputs, level, history)
        return [pb.Part(name=name, data=data) for name, data in parts.items()]
