"""The way of a client's frame: the device's work, then the uplink."""

import asyncio
import contextlib
from collections.abc import Awaitable

from splitwire_common.detections import Detections
from splitwire_common.errors import BundleMismatchError, UsageError
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.routes import RouteOption
from splitwire_common.tensors import Array
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages
from splitwire_edge.chains import Chain
from splitwire_edge.prepared import PreparedFrame
from splitwire_edge.replies import checked_result, detections_in
from splitwire_edge.routing.dispatcher import Dispatcher
from splitwire_edge.routing.runner import Outgoing
from splitwire_edge.uplink import Reply, Uplink


class Pipeline:
    """One bundle. It is its dispatcher's sender."""

    def __init__(self, routes: Dispatcher, uplink: Uplink | None, window: int) -> None:
        """The route `local` needs no uplink."""
        self.routes, self.uplink = routes, uplink
        # Frames beyond it wait here, before they cost memory and before their time-out starts.
        self._window = asyncio.Semaphore(window)
        self._window_size, self._is_closed = window, False

    @property
    def is_up(self) -> bool:
        return self.uplink is not None and not self.uplink.failure

    @property
    def has_failed(self) -> bool:
        return self._is_closed or bool(self.uplink and self.uplink.failure)

    async def detect(
        self, frame: PreparedFrame, min_score: float | None, nms_iou: float | None, chain: Chain | None = None
    ) -> Detections:
        """A frame in a chain may be predicted from the one before it, if the codec can do that."""
        self.routes.check_finds_boxes()
        option, reply = await self._serve(frame, pb.Frame(min_score=min_score, nms_iou=nms_iou), chain)
        return in_source_pixels(
            detections_in(reply, frame.timings_ms),
            frame.placement,
            class_names=self.routes.version.manifest.spec.labels,
            route=option.route,
            level=option.level or None,
            timings_ms=frame.timings_with_total_ms(),
        )

    async def infer(self, frame: PreparedFrame) -> dict[str, Array]:
        _, reply = await self._serve(frame, pb.Frame(raw=True), None)
        return messages.tensors_from_wire(checked_result(reply, "tensors", frame.timings_ms).tensors)

    def send(self, outgoing: Outgoing) -> Awaitable[Reply]:
        assert self.uplink is not None
        return self.uplink.send(outgoing.message, outgoing.chained)

    def probe(self, message: pb.Frame) -> Awaitable[Reply]:
        assert self.uplink is not None
        return self.uplink.send(message)

    async def drain(self) -> None:
        """Returns once the frames that have been handed over have ended."""
        async with contextlib.AsyncExitStack() as places:
            for _ in range(self._window_size):
                await places.enter_async_context(self._window)

    async def close(self) -> None:
        self._is_closed = True
        if self.uplink:
            await self.uplink.close()
        self.routes.close()

    async def _serve(
        self, frame: PreparedFrame, wishes: pb.Frame, chain: Chain | None
    ) -> tuple[RouteOption, Reply]:
        async with self._window:
            self._check()
            try:
                return await self.routes.serve(frame, wishes, chain, self)
            except RuntimeError:
                self._check()  # Closing has ended the stages' threads.
                raise

    def _check(self) -> None:
        if self.uplink:
            # The device still has all of the version that the server has replaced.
            is_replaced = isinstance(self.uplink.failure, BundleMismatchError)
            if self._is_closed or not (is_replaced and self.routes.runner.local_option):
                self.uplink.check()
        elif self._is_closed:
            raise UsageError("the client is closed")
