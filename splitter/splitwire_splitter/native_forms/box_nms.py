"""box_nms: the surviving rows from best to worst, then rows of -1."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import onnx_ir as ir
import pydantic

from splitwire_splitter.native_forms.form import END, Form, Shape, Writer
from splitwire_splitter.native_forms.suppression import Candidates, best_first, survivors


class BoxNms(Form):
    input_count: ClassVar[int] = 1

    # Below 0 the result would depend on how MXNet's comparisons treat NaN.
    overlap_thresh: pydantic.NonNegativeFloat = 0.5
    valid_thresh: float = 0
    topk: int = -1
    coord_start: int = 2
    score_index: int = 1
    id_index: int = -1
    background_id: int = -1
    force_suppress: bool = False
    in_format: Literal["corner", "center"] = "corner"
    out_format: Literal["corner", "center"] = "corner"

    def check(self, shape: Shape) -> None:
        columns = [self.score_index, *range(self.coord_start, self.coord_start + 4)]
        if self.id_index >= 0:
            columns.append(self.id_index)
        if len(shape) < 2 or len(set(columns) & set(range(shape[-1]))) != len(columns):
            raise ValueError("its score, class and coordinates are not distinct columns of its input")

    def write(self, w: Writer, inputs: Sequence[ir.Value], shape: Shape) -> ir.Value:
        if self.topk == 0:
            # MXNet then passes its input on, even if the formats differ.
            return w.op("Identity", inputs[0])
        return w.each_table(inputs[0], shape, lambda rows: self._suppress(w, rows, shape[-2]))

    def _suppress(self, w: Writer, rows: ir.Value, count: int) -> ir.Value:
        scores = w.column(rows, self.score_index)
        is_valid = w.op("Greater", scores, w.real(self.valid_thresh))
        if self.id_index >= 0:
            is_background = w.op("Equal", w.column(rows, self.id_index), w.real(self.background_id))
            is_valid = w.op("And", is_valid, w.op("Not", is_background))
        limit = count if self.topk < 0 else min(self.topk, count)
        rows = w.op("Gather", rows, best_first(w, scores, is_valid, limit))
        is_kept = survivors(w, self._candidates(w, rows), "Greater", self.overlap_thresh)
        if self.in_format != self.out_format:
            rows = self._converted(w, rows)
        return w.padded(w.op("Gather", rows, w.positions(is_kept)), count)

    def _candidates(self, w: Writer, rows: ir.Value) -> Candidates:
        classes = None
        if self.id_index >= 0 and not self.force_suppress:
            classes = w.op("Cast", w.column(rows, self.id_index), to=ir.DataType.INT32)
        first, second = self._pairs(w, rows)
        if self.in_format == "corner":
            return Candidates(first, second, w.op("Sub", second, first), classes)
        return Candidates(*_corners(w, first, second), second, classes)

    def _converted(self, w: Writer, rows: ir.Value) -> ir.Value:
        first, second = self._pairs(w, rows)
        if self.out_format == "corner":
            pairs = _corners(w, first, second)
        else:
            pairs = w.op("Div", w.op("Add", first, second), w.real(2)), w.op("Sub", second, first)
        before, after = w.slice(rows, 0, self.coord_start), w.slice(rows, self.coord_start + 4, END)
        # MXNet takes every row whose first coordinate is negative for padding, and leaves it as it is.
        is_skipped = w.op("Less", w.slice(first, 0, 1), w.real(0))
        return w.op("Where", is_skipped, rows, w.op("Concat", before, *pairs, after, axis=1))

    def _pairs(self, w: Writer, rows: ir.Value) -> tuple[ir.Value, ir.Value]:
        start = self.coord_start
        return w.slice(rows, start, start + 2), w.slice(rows, start + 2, start + 4)


def _corners(w: Writer, centres: ir.Value, sizes: ir.Value) -> tuple[ir.Value, ir.Value]:
    halves = w.op("Div", sizes, w.real(2))
    return w.op("Sub", centres, halves), w.op("Add", centres, halves)
