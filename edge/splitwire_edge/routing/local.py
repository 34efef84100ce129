"""The bottom net on the device."""

from splitwire_common.files import FileStore
from splitwire_common.heads import Postprocessor
from splitwire_common.manifest import Manifest, Route
from splitwire_common.net import ONNX
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime
from splitwire_common.stage import RuntimeStage, Stage
from splitwire_common.tensors import Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages
from splitwire_edge.uplink import Reply


class LocalBottom:
    """It answers as a server does, so that nothing behind it has to tell the two apart."""

    def __init__(self, manifest: Manifest, route: Route) -> None:
        self._net = manifest.cuts[route.cut].bottom
        self.files = self._net.graphs[ONNX].files
        self._postprocess = Postprocessor(manifest.spec, self._net.outputs) if manifest.spec.head else None
        self._bottom, self._head = RuntimeStage("bottom"), Stage("head")

    async def open(self, store: FileStore, options: RuntimeOptions) -> None:
        await self._bottom.open(lambda: OnnxRuntime(self._net, store, options))

    async def answer(self, crossing: Tensors, wishes: pb.Frame) -> Reply:
        def head(outputs: Tensors) -> pb.Result:
            if wishes.raw or self._postprocess is None:
                return pb.Result(tensors=messages.tensors_to_wire(outputs))
            found = self._postprocess(outputs, *messages.thresholds_of(wishes))
            return pb.Result(detections=messages.detections_to_wire(found))

        timings_ms: dict[str, float] = {}
        result: pb.Result = await self._bottom.process(crossing, timings_ms, after=[(self._head, head)])
        result.timings.CopyFrom(messages.timings_to_wire(timings_ms))
        return Reply(result, wire_bytes=0, round_trip_ms=0.0)

    def close(self) -> None:
        self._bottom.close()
        self._head.close()
