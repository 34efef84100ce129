"""The bottom net on the device, for outages."""

import functools

from splitwire_common.detections import Detections
from splitwire_common.errors import UsageError
from splitwire_common.files import FileStore
from splitwire_common.heads import Postprocessor
from splitwire_common.manifest import Manifest, Route
from splitwire_common.net import ONNX
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime
from splitwire_common.stage import RuntimeStage, Stage
from splitwire_common.tensors import Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire.messages import parts_by_name
from splitwire_edge.top_half import PreparedFrame, TopHalf

ROUTE = "local"


def local_files(manifest: Manifest, route: Route) -> set[str]:
    """What the device needs beyond its own half."""
    bottom = manifest.cuts[route.cut].bottom
    if ONNX not in bottom.graphs:
        raise UsageError(
            f"ONNX Runtime cannot run its bottom net ({bottom.unsupported.get(ONNX, 'it has no graph')}), "
            'so outage = "local" cannot work; use "spool"'
        )
    return {sha256 for net in (bottom, *route.nets) for sha256 in net.graphs[ONNX].files}


class LocalBottom:
    """It takes the same encoded frames as the server, so the boxes do not jump when an outage starts."""

    def __init__(self, top: TopHalf) -> None:
        self._top, manifest = top, top.version.manifest
        self._net = manifest.cuts[top.route.cut].bottom
        self._postprocess = Postprocessor(manifest.spec, self._net.outputs)
        self._decode, self._bottom, self._head = Stage("decode"), RuntimeStage("bottom"), Stage("head")

    async def open(self, store: FileStore, options: RuntimeOptions) -> None:
        await self._decode.run(functools.partial(self._top.codec.warm_up, decoder=True))
        await self._bottom.open(lambda: OnnxRuntime(self._net, store, options))

    async def detect(self, frame: PreparedFrame, message: pb.Frame) -> Detections:
        """In the pixels of the network's input."""
        min_score = message.min_score if message.HasField("min_score") else None

        def decode(message: pb.Frame) -> Tensors:
            return self._top.codec.decode(parts_by_name(message), frame.level)

        found: Detections = await self._bottom.process(
            message,
            frame.timings_ms,
            before=[(self._decode, decode)],
            after=[(self._head, lambda outputs: self._postprocess(outputs, min_score))],
        )
        return found

    def close(self) -> None:
        for stage in (self._decode, self._bottom, self._head):
            stage.close()
