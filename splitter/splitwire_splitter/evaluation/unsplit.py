"""The unsplit model as a detector: the reference for every route, and the server of every upload."""

from splitwire_common.bundle import Bundle
from splitwire_common.detections import Detections
from splitwire_common.errors import InferenceError
from splitwire_common.heads import Postprocessor
from splitwire_common.preprocess import Placement
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.runtimes.onnx_graph import weight_files
from splitwire_common.runtimes.onnx_runtime import open_session
from splitwire_common.tensors import Array, Tensors
from splitwire_splitter.evaluation.agreement import FOUND_SCORE, in_source
from splitwire_splitter.whole import Run, open_mxnet_original, whole_input


class Unsplit:
    def __init__(self, bundle: Bundle, options: RuntimeOptions) -> None:
        self.spec, self._whole = bundle.manifest.spec, bundle.manifest.whole
        self._outputs = bundle.manifest.cuts[0].bottom.outputs
        self._postprocess = Postprocessor(self.spec, self._outputs)
        self.class_count = len(self.spec.labels) or self._postprocess.head.class_count
        self._run = _open_optimised(bundle, options)

    def detect(self, pixels: Array, placement: Placement) -> Detections:
        outputs = self._run(whole_input(self._whole, pixels, self.spec.input))
        return self.decode(
            {t.name: outputs[t.name].astype(t.dtype, copy=False) for t in self._outputs}, placement
        )

    def decode(self, outputs: Tensors, placement: Placement) -> Detections:
        """Also for a bottom net's outputs."""
        return in_source(self._postprocess(outputs, FOUND_SCORE), placement)


def _open_optimised(bundle: Bundle, options: RuntimeOptions) -> Run:
    whole = bundle.manifest.whole
    if whole.onnx is None:
        return open_mxnet_original(whole, bundle)
    session = open_session(bundle.read(whole.onnx.graph), options, weight_files(whole.onnx, bundle))
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Tensors) -> dict[str, Array]:
        try:
            return dict(zip(names, session.run(names, dict(inputs)), strict=True))
        except Exception as error:  # ONNX Runtime's exception classes share no other base.
            raise InferenceError(f"the unsplit model fails in ONNX Runtime: {error}") from error

    return run
