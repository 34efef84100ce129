"""Any model whose graph gives boxes and scores, with or without NMS of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from splitwire_common.errors import SpecError
from splitwire_common.heads.base import Candidates, Head, choose_output, corners
from splitwire_common.heads.probes import are_often_inverted, require_whole_numbers
from splitwire_common.heads.scores import (
    Activation,
    Background,
    check_activation,
    class_scores,
    count_classes,
)
from splitwire_common.heads.tables import BoxFormat, Column, NamedColumns, SeparateOutputs, Table
from splitwire_common.schema import Record
from splitwire_common.tensors import Array, Tensors, TensorSpec


class _Options(Record):
    boxes: str | None = None
    scores: str | None = None
    class_ids: str | None = None
    format: BoxFormat = "xyxy"
    # In place of the four above.
    output: str | None = None
    columns: tuple[Column, ...] | None = None
    # The output that says how many rows are not padding.
    count: str | None = None
    units: Literal["pixels", "fractions"] = "pixels"
    background: Background = "none"
    activation: Activation = "none"


class BoxesHead(Head):
    # Replaces the probe's advice where the user's spec does not have this head's keys.
    _remedy: str | None = None

    def __init__(
        self, options: Mapping[str, Any], outputs: Sequence[TensorSpec], input_size: tuple[int, int]
    ) -> None:
        self._options = settings = _Options.model_validate(options)
        self._input_size = input_size
        self._scale = np.array(input_size * 2 if settings.units == "fractions" else 1, np.float32)
        self._count = _find_count(outputs, settings)
        outputs = [output for output in outputs if output.name != self._count]
        self._source: NamedColumns | SeparateOutputs
        if settings.columns is not None:
            if clash := settings.model_fields_set & {"boxes", "scores", "class_ids", "format"}:
                raise SpecError(f"head.columns says where everything is; remove head.{min(clash)}")
            self._source = NamedColumns(outputs, settings.output, settings.columns)
            self._format = self._source.format
        elif settings.output is not None or len(outputs) == 1:
            raise SpecError(
                'to read boxes from one output, set head.columns, as in ["x1", "y1", "x2", "y2", "score"]'
            )
        else:
            self._source = SeparateOutputs(outputs, settings.boxes, settings.scores, settings.class_ids)
            self._format = settings.format
        if self._source.ids_name is not None:
            if settings.background == "last" or settings.activation == "softmax":
                raise SpecError(
                    'with class IDs, head.background cannot be "last", nor head.activation "softmax"'
                )
        elif self._source.score_columns is not None:
            self.class_count = count_classes(
                self._source.score_columns, settings.activation, settings.background
            )

    def decode(self, outputs: Tensors, min_score: float) -> Candidates:
        settings, table = self._options, self._read(outputs)
        has_ids = table.class_ids is not None
        scores = class_scores(table.scores, settings.activation, "none" if has_ids else settings.background)
        if table.objectness is not None:
            squash: Activation = "none" if settings.activation == "none" else "sigmoid"
            scores = scores * class_scores(table.objectness[:, None], squash)
        if table.class_ids is None:
            return Candidates(self._corners(table.boxes) * self._scale, scores)
        class_ids = table.class_ids.astype(np.int64) - (settings.background == "first")
        return Candidates(self._corners(table.boxes) * self._scale, scores[:, 0], class_ids)

    def check_probe(self, outputs: Tensors) -> Mapping[str, Any]:
        table, source, activation = self._read(outputs), self._source, self._options.activation
        if activation == "none":
            # Padding is zeros, or -1 throughout.
            table = table.take(~np.isin(table.scores, (0, -1)).all(axis=1))
        if table.class_ids is not None and source.ids_name is not None:
            remedy = self._remedy or "check head.class_ids or head.columns"
            require_whole_numbers(table.class_ids, source.ids_name, remedy)
        check_activation(table.scores, source.scores_name, activation, self._remedy)
        boxes = self._corners(table.boxes)
        if are_often_inverted(boxes * self._scale):
            remedy = (
                self._remedy or "check head.format or head.columns; offsets from anchors need the ssd head"
            )
            raise SpecError(
                f"read as {self._format}, many boxes in {source.boxes_name!r} are inside out; {remedy}"
            )
        if (units := self._evident_units(boxes)) not in (None, self._options.units):
            remedy = self._remedy or f'set head.units = "{units}"'
            raise SpecError(f"the boxes in {source.boxes_name!r} are in {units}; {remedy}")
        return {}

    def _read(self, outputs: Tensors) -> Table:
        """Without the rows that are known to be padding, whose other values may be anything."""
        table = self._source.read(outputs)
        if self._count is not None:
            table = table.take(slice(max(0, int(outputs[self._count].item()))))
        return table if table.class_ids is None else table.take(table.class_ids >= 0)

    def _corners(self, boxes: Array) -> Array:
        boxes = boxes.astype(np.float32, copy=False)
        if self._format == "cxcywh":
            return corners(boxes[:, :2], boxes[:, 2:])
        if self._format == "xywh":
            return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        return boxes[:, [1, 0, 3, 2]] if self._format == "yxyx" else boxes

    def _evident_units(self, boxes: Array) -> str | None:
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
        if not len(boxes) or min(self._input_size) < 32:
            return None
        if np.abs(boxes).max() <= 2:
            return "fractions"
        # An untrained model's fractions can be large too, but then they scatter to both sides of zero.
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        is_inside = len(boxes) >= 8 and ((centers >= 0) & (centers <= self._input_size)).all()
        return "pixels" if is_inside and np.median(centers) > 4 else None


class FinishedRows(BoxesHead):
    """For the heads of families that are also exported with their decoding and NMS in the graph."""

    needs_nms = False
    _remedy = 'describe the rows in a spec, with head.type = "boxes", head.columns and head.units'


def _find_count(outputs: Sequence[TensorSpec], settings: _Options) -> str | None:
    def is_single(output: TensorSpec) -> bool:
        return output.is_static and output.size == 1

    if settings.count is not None:
        return choose_output(
            outputs, settings.count, "count", "one number", lambda o: is_single(o) or not o.is_static
        ).name
    singles = [o for o in outputs if is_single(o) and o.name not in (settings.scores, settings.class_ids)]
    # Beside a single box, a single number could as well be its class.
    if not singles or all(output.is_static and output.size <= 4 for output in outputs):
        return None
    return choose_output(singles, None, "count", "one number", is_single).name
