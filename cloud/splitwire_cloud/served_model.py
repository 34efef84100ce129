"""A bundle as the server runs it: decode, bottom net and head, each on its own thread."""

import functools
import logging
import time

from splitwire_cloud.histories import Histories
from splitwire_cloud.runtime_choice import open_cloud_runtime
from splitwire_common.bundle import Bundle
from splitwire_common.codecs import Codec
from splitwire_common.codecs.bitstream import History, MissingReferenceError
from splitwire_common.codecs.packing import pack
from splitwire_common.errors import FrameError, FrameTooLargeError, TensorError, UsageError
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
        # The most that one takes on any route.
        self._history_bytes = 0
        outputs = manifest.cuts[0].bottom.outputs
        self._postprocess = Postprocessor(manifest.spec, outputs) if manifest.spec.head else None
        self._decode, self._head = Stage("decode"), Stage("head")
        self._bottoms = [RuntimeStage("bottom") for _ in manifest.cuts]

    async def open(self, runtime: str, options: RuntimeOptions) -> None:
        """Returns once every codec and bottom net is loaded and warm."""
        # Edges download files that the server itself never runs, so all of them are checked now.
        await self._decode.run(self.bundle.verify)
        for codec in self._codecs:
            await self._decode.run(functools.partial(codec.warm_up, decoder=True))
            self._history_bytes = max(self._history_bytes, await self._decode.run(codec.history_bytes))
        for stage, cut in zip(self._bottoms, self.bundle.manifest.cuts, strict=True):
            await stage.open(functools.partial(open_cloud_runtime, runtime, self.bundle, cut.bottom, options))

    def new_histories(self) -> Histories:
        return Histories(self._codecs, self._history_bytes)

    async def answer(self, frame: pb.Frame, histories: Histories) -> pb.Result:
        """Whatever goes wrong becomes this frame's error. A chain is decoded in the order of the calls."""
        start = time.perf_counter()
        timings_ms: dict[str, float] = {}
        try:
            result = await self._infer(frame, histories, timings_ms)
        except Exception as error:
            logger.log(
                # The edge mends this by itself.
                logging.DEBUG if isinstance(error, MissingReferenceError) else logging.WARNING,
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

    async def _infer(self, frame: pb.Frame, histories: Histories, timings_ms: dict[str, float]) -> pb.Result:
        # Nothing may be awaited before the frame is in the decoder's queue, or another could pass it.
        routes = self.bundle.manifest.routes
        if frame.route >= len(routes):
            raise TensorError(f"the frame names route {frame.route}, but the bundle has {len(routes)} routes")
        route = routes[frame.route]
        min_score = frame.min_score if frame.HasField("min_score") else None
        nms_iou = frame.nms_iou if frame.HasField("nms_iou") else None
        history = histories.of(frame.route, frame.chain)

        def decode(frame: pb.Frame) -> Tensors:
            crossing = _decode(self._codecs[frame.route], frame, history)
            # Only now, since the chain's next frame is predicted from this one even if it is refused.
            for name, value in (("min_score", min_score), ("nms_iou", nms_iou)):
                if value is not None and not 0 <= value <= 1:
                    raise TensorError(f"{name} must be between 0 and 1, not {value}")
            return crossing

        def reply(outputs: Tensors) -> pb.Result:
            if self._postprocess is None or frame.raw:
                return _raw_result(outputs)
            return pb.Result(
                detections=messages.detections_to_wire(self._postprocess(outputs, min_score, nms_iou))
            )

        result: pb.Result = await self._bottoms[route.cut].process(
            frame,
            timings_ms,
            before=[(self._decode, decode)],
            after=[(self._head, reply)],
            in_order=history is not None,
        )
        return result


def _decode(codec: Codec, frame: pb.Frame, history: History | None) -> Tensors:
    parts = {part.name: part.data for part in frame.parts}
    try:
        if len(parts) != len(frame.parts):
            raise TensorError("the frame holds several tensors of one name")
        return codec.decode(parts, frame.level, history)
    except (TensorError, UsageError) as error:
        # Against an older reference, the next frame could pass for damaged, and would not be sent again.
        if history is not None:
            history.reset()
        if isinstance(error, UsageError):
            raise TensorError(str(error)) from error
        raise


def _raw_result(outputs: Tensors) -> pb.Result:
    size = sum(array.nbytes + len(name.encode()) + _ENVELOPE_BYTES for name, array in outputs.items())
    if size > DEFAULT_MAX_MESSAGE_BYTES:
        raise FrameTooLargeError(
            f"the raw outputs take {size:,} bytes; the limit on a reply is {DEFAULT_MAX_MESSAGE_BYTES:,}"
        )
    return pb.Result(tensors=messages.tensors_to_wire(outputs))
