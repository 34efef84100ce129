"""Heads by name, and the way from a model's outputs to its detections."""

from collections.abc import Sequence

import numpy as np
import pydantic

from splitwire_common.detections import Detections
from splitwire_common.errors import InferenceError, SpecError
from splitwire_common.heads.base import Head
from splitwire_common.heads.detr import DetrHead
from splitwire_common.heads.yolox import YoloxHead
from splitwire_common.nms import suppress
from splitwire_common.schema import describe, suggest
from splitwire_common.spec import ModelSpec
from splitwire_common.tensors import Tensors, TensorSpec

_HEADS: dict[str, type[Head]] = {"detr": DetrHead, "yolox": YoloxHead}


class Postprocessor:
    """A spec's head and NMS. Raises SpecError if the spec does not fit the model's outputs."""

    def __init__(self, spec: ModelSpec, outputs: Sequence[TensorSpec]) -> None:
        assert spec.head is not None, "a model without a head has raw outputs only"
        if spec.head.type not in _HEADS:
            raise SpecError(f"there is no head {spec.head.type!r}{suggest(spec.head.type, list(_HEADS))}")
        try:
            self.head = _HEADS[spec.head.type](spec.head.model_extra or {}, outputs, spec.input.fixed_size)
        except pydantic.ValidationError as error:
            raise SpecError(f"the {spec.head.type} head's options are invalid: {describe(error)}") from error
        if spec.labels and len(spec.labels) != self.head.class_count:
            raise SpecError(
                f"the model has {self.head.class_count} classes, but there are {len(spec.labels)} labels "
                f"({spec.labels[0]!r:.40} to {spec.labels[-1]!r:.40}); give one for each class, one a line"
            )
        self._nms = spec.nms

    def __call__(
        self, outputs: Tensors, min_score: float | None = None, nms_iou: float | None = None
    ) -> Detections:
        """One frame's detections, in the pixels of the network's input."""
        min_score = self._nms.min_score if min_score is None else min_score
        # NaN fails every comparison with a threshold, and so would pass for an empty scene.
        if broken := [name for name, array in outputs.items() if array.size and np.isnan(array.min())]:
            raise InferenceError(f"the model's output {broken[0]!r} holds NaN")
        with np.errstate(invalid="ignore", over="ignore"):
            candidates = self.head.decode(outputs, min_score)
        if self._nms.multi_label:
            rows, class_ids = np.nonzero(candidates.scores >= min_score)
        else:
            rows = np.flatnonzero(candidates.scores.max(axis=1) >= min_score)
            class_ids = candidates.scores[rows].argmax(axis=1)
        boxes, scores = candidates.boxes_xyxy[rows], candidates.scores[rows, class_ids]
        if not (np.isfinite(candidates.scores).all() and np.isfinite(boxes).all()):
            raise InferenceError("the model's outputs overflowed: its scores or boxes are not finite")
        kept = suppress(
            boxes,
            scores,
            class_ids if self._nms.per_class else np.zeros_like(class_ids),
            self._nms.iou if nms_iou is None else nms_iou,
            self._nms.max_detections,
        )
        return Detections(class_ids=class_ids[kept], scores=scores[kept], boxes=boxes[kept])
