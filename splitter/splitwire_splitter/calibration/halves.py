"""The two halves of one cut, open for the many runs of a calibration."""

import contextlib
import threading

import onnx_ir as ir

from splitwire_cloud.mxnet_runtime import MxnetRuntime
from splitwire_common.detections import Detections
from splitwire_common.errors import FrameError, ModelError
from splitwire_common.files import MemoryStore
from splitwire_common.heads import Postprocessor
from splitwire_common.net import ONNX, Net
from splitwire_common.progress import Progress
from splitwire_common.runtimes.base import Runtime, RuntimeOptions
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime
from splitwire_common.spec import ModelSpec
from splitwire_common.tensors import Array, Tensors, check_finite
from splitwire_splitter.calibration.layout import Layout
from splitwire_splitter.calibration.views import View
from splitwire_splitter.calibration.workers import Workers
from splitwire_splitter.graph.cuts import Cut
from splitwire_splitter.graph.features import feature_maps
from splitwire_splitter.graph.halves import bottom_half, top_half
from splitwire_splitter.graph.quantise import channel_axis
from splitwire_splitter.graph.values import spec_of
from splitwire_splitter.nets import in_both_formats
from splitwire_splitter.onnx_export import onnx_net

# With fewer cells a frame, there is too little to learn from and too little to save.
_FEWEST_CELLS = 4


def layouts_of(model: ir.Model, cut: Cut, spec: ModelSpec) -> list[Layout]:
    """The crossing tensors that a codec can be fitted to: the feature maps."""
    graph = top_half(model, cut).graph
    features = feature_maps(graph)
    layouts = [
        Layout.of(spec_of(value), channel_axis(value), spec.input.fixed_size)
        for value in graph.outputs
        if value.name in features and spec_of(value).is_float and spec_of(value).size
    ]
    return [layout for layout in layouts if layout.map_shape[1] * layout.map_shape[2] >= _FEWEST_CELLS]


class Halves(contextlib.ExitStack):
    """Its workers may all use it at once."""

    def __init__(self, model: ir.Model, cut: Cut, spec: ModelSpec, progress: Progress) -> None:
        super().__init__()
        self.cut, self.spec, self.layouts = cut, spec, layouts_of(model, cut, spec)
        fitted = {layout.tensor.name for layout in self.layouts}
        self.unfitted = [tensor for tensor in cut.crossing if tensor.name not in fitted]
        self.store = MemoryStore()
        self.bottom_net = in_both_formats(bottom_half(model, cut), self.store)
        self.postprocess = Postprocessor(spec, self.bottom_net.outputs)
        self._top = self._open(OnnxRuntime, onnx_net(top_half(model, cut), self.store))
        has_onnx = ONNX in self.bottom_net.graphs
        self._bottom = self._open(OnnxRuntime if has_onnx else MxnetRuntime, self.bottom_net)
        # A session of ONNX Runtime serves several threads at once. An executor of MXNet does not.
        self._turn = contextlib.nullcontext() if has_onnx else threading.Lock()
        self.workers = self.enter_context(contextlib.closing(Workers(progress)))

    def _open(self, kind: type[Runtime], net: Net) -> Runtime:
        return self.enter_context(contextlib.closing(kind(net, self.store, RuntimeOptions(threads=1))))

    def outputs(self, crossing: Tensors) -> dict[str, Array]:
        with self._turn:
            return self._bottom.run(crossing)

    def crossing(self, view: View) -> dict[str, Array]:
        tensors = self._top.run({self._top.net.inputs[0].name: view.pixels})
        try:
            for name, array in tensors.items():
                check_finite(name, array)
        except FrameError as error:
            raise ModelError(f"on a calibration frame, {error}") from error
        return tensors

    def detect(self, crossing: Tensors, min_score: float, nms_iou: float | None = None) -> Detections:
        return self.postprocess(self.outputs(crossing), min_score, nms_iou)
