"""A bundle as the server runs it: decode, bottom net and head, each on its own thread."""

import functools
import logging
import time

from splitwire_cloud.runtime_choice import open_cloud_runtime
from splitwire_common.bundle import Bundle
from splitwire_common.codecs import Codec
from splitwire_common.codecs.packing import pack
from splitwire_common.errors import FrameError, FrameTooLargeError, TensorError
from splitwire_common.heads import Postprocessor
from splitwire_common.limits import DEFAULT_MAX_MESSAGE_BYTES
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.stage import RuntimeStage, Stage
from splitwire_common.tensors import Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages

logger = logging.getLogger(__name__)

# Room in a reply for what surrounds its tensors.
_ENVELOPE_BYTES = 256


class ServedModel:
    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        self.bundle = bundle
        self.packed_manifest = pack(bundle.manifest_bytes)
        self._codecs = [Codec(manifest, route, bundle) for route in manifest.routes]
        outputs = manifest.cuts[0].bottom.outputs
        self._postprocess = Postprocessor(manifest.spec, outputs) if manifest.spec.head else None
        self._decode, self._head = Stage("decode"), Stage("head")
        self._bottoms = [RuntimeStage("bottom") for _ in manifest.cuts]

    async def open(self, runtime: str, options: RuntimeOptions) -> None:
        """Returns once every bottom net is loaded and warm."""
        # Edges download files that the server itself never runs, so all of them are checked now.
        await self._decode.run(self.bundle.verify)
        for stage, cut in zip(self._bottoms, self.bundle.manifest.cuts, strict=True):
            await stage.open(functools.partial(open_cloud_runtime, runtime, self.bundle, cut.bottom, options))

    async def answer(self, frame: pb.Frame) -> pb.Result:
        """Whatever goes wrong becomes this frame's error."""
        start = time.perf_counter()
        timings_ms: dict[str, float] = {}
        try:
            result = await self._infer(frame, timings_ms)
        except Exception as error:
            logger.warning(
                "%s: frame %d failed: %s",
                self.bundle.name,
                frame.id,
                error,
                exc_info=not isinstance(error, FrameError),
            )
            result = pb.Result(error=messages.error_to_wire(error))
        timings_ms["queue"] = max(0.0, (time.perf_counter() - start) * 1000 - sum(timings_ms.values()))
        result.frame_id = frame.id
        result.timings.CopyFrom(messages.timings_to_wire(timings_ms))
        return result

    def close(self) -> None:
        for stage in (self._decode, *self._bottoms, self._head):
            stage.close()

    async def _infer(self, frame: pb.Frame, timings_ms: dict[str, float]) -> pb.Result:
        routes = self.bundle.manifest.routes
        if frame.route >= len(routes):
            raise TensorError(f"the frame names route {frame.route}, but the bundle has {len(routes)} routes")
        route = routes[frame.route]
        if frame.level:
            raise TensorError(f"the frame names level {frame.level}, but codec {route.codec} has no levels")
        min_score = frame.min_score if frame.HasField("min_score") else None
        nms_iou = frame.nms_iou if frame.HasField("nms_iou") else None
        for name, value in (("min_score", min_score), ("nms_iou", nms_iou)):
            if value is not None and not 0 <= value <= 1:
                raise TensorError(f"{name} must be between 0 and 1, not {value}")
        parts = {part.name: part.data for part in frame.parts}
        if len(parts) != len(frame.parts):
            raise TensorError("the frame holds several tensors of one name")

        def reply(outputs: Tensors) -> pb.Result:
            if self._postprocess is None or frame.raw:
                return _raw_result(outputs)
            return pb.Result(
                detections=messages.detections_to_wire(self._postprocess(outputs, min_score, nms_iou))
            )

        result: pb.Result = await self._bottoms[route.cut].process(
            parts,
            timings_ms,
            before=[(self._decode, self._codecs[frame.route].decode)],
            after=[(self._head, reply)],
        )
        return result


def _raw_result(outputs: Tensors) -> pb.Result:
    size = sum(array.nbytes + len(name.encode()) + _ENVELOPE_BYTES for name, array in outputs.items())
    if size > DEFAULT_MAX_MESSAGE_BYTES:
        raise FrameTooLargeError(
            f"the raw outputs take {size:,} bytes; the limit on a reply is {DEFAULT_MAX_MESSAGE_BYTES:,}"
        )
    return pb.Result(tensors=messages.tensors_to_wire(outputs))
