"""The way of a client's frame: the top half, then the uplink."""

import asyncio

from splitwire_common.detections import Detections
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.tensors import Array
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages
from splitwire_edge.chains import Chain
from splitwire_edge.fetch import ModelVersion
from splitwire_edge.replies import checked_result, detections_in
from splitwire_edge.top_half import PreparedFrame, TopHalf
from splitwire_edge.uplink import Reply, Uplink


class Pipeline:
    """One route of one bundle."""

    def __init__(self, version: ModelVersion, route_index: int, uplink: Uplink, window: int) -> None:
        self.top, self.uplink = TopHalf(version, route_index), uplink
        # Frames beyond it wait here, before they cost memory and before their time-out starts.
        self._window = asyncio.Semaphore(window)

    async def detect(
        self, frame: PreparedFrame, min_score: float | None, nms_iou: float | None, chain: Chain | None = None
    ) -> Detections:
        """A frame in a chain may be predicted from the one before it, if the codec can do that."""
        self.top.check_finds_boxes()
        reply = await self._send(frame, pb.Frame(min_score=min_score, nms_iou=nms_iou), chain)
        return in_source_pixels(
            detections_in(reply, frame.timings_ms),
            frame.placement,
            class_names=self.top.version.manifest.spec.labels,
            route=self.top.route.name,
            level=frame.level or None,
            timings_ms=frame.timings_with_total_ms(),
        )

    async def infer(self, frame: PreparedFrame) -> dict[str, Array]:
        reply = await self._send(frame, pb.Frame(raw=True))
        return messages.tensors_from_wire(checked_result(reply, "tensors", frame.timings_ms).tensors)

    async def close(self) -> None:
        await self.uplink.close()
        self.top.close()

    async def _send(self, frame: PreparedFrame, wishes: pb.Frame, chain: Chain | None = None) -> Reply:
        message, chained = self.top.message(frame, wishes), None
        async with self._window:
            self.uplink.check()
            try:
                if chain and self.top.route.fit:
                    chained = self.top.chained(frame, await self.top.run(frame), chain)
                else:
                    message.parts.extend(await self.top.run_and_encode(frame))
            except RuntimeError:
                self.uplink.check()  # Closing has ended the stages' threads.
                raise
            return await self.uplink.send(message, chained)
