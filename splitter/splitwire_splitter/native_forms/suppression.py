"""Greedy non-maximum suppression, with MXNet's arithmetic.

ONNX's NonMaxSuppression will not do: it turns inverted boxes round, has only `>` as its test and only
thresholds from 0 to 1, and needs a row of scores for each class, whose number a graph does not state.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from splitwire_splitter.native_forms.form import END, Writer

# A round compares at most this many boxes with all others, so memory grows only linearly.
_ROUND_BOXES = 64


@dataclass(frozen=True)
class Candidates:
    """Boxes from best to worst. Those of different classes leave each other alone."""

    # x and y of the two corners, each of shape (n, 2).
    low: ir.Value
    high: ir.Value
    # Width and height. They are given apart since `high - low` may round differently.
    sizes: ir.Value
    classes: ir.Value | None


def best_first(w: Writer, scores: ir.Value, is_valid: ir.Value, limit: int) -> ir.Value:
    """The positions of the best valid scores, `limit` at most. Equal ones keep their order."""
    masked = w.op("Where", is_valid, scores, w.real(-np.inf))
    _, order = w.op_with_outputs(2, "TopK", masked, w.constant([limit]))
    return w.op("Compress", order, w.op("Gather", is_valid, order), axis=0)


def survivors(w: Writer, boxes: Candidates, test: str, threshold: float) -> ir.Value:
    """A mask of the boxes whose IoU with no better survivor passes `test`, an ONNX comparison.

    Each round looks at the best undecided boxes. Those that none of the others suppresses survive for
    certain, and they settle every box that they overlap. The very best is always among them.
    """
    sizes = w.op("Where", w.op("Less", boxes.sizes, w.real(0)), w.real(0), boxes.sizes)
    areas = w.op("Mul", w.column(sizes, 0), w.column(sizes, 1))

    def edges(corner: ir.Value, for_nan: float) -> list[tuple[ir.Value, ir.Value]]:
        """For x and y, the edge in the better box of a pair and in the worse one.

        In MXNet's comparisons, NaN makes the better box empty and the worse one endless.
        """
        is_known = w.op("Equal", corner, corner)
        better, worse = (w.op("Where", is_known, corner, w.real(x)) for x in (for_nan, -for_nan))
        return [(w.column(better, axis), w.column(worse, axis)) for axis in (0, 1)]

    bounds = list(zip(edges(boxes.low, np.inf), edges(boxes.high, -np.inf), strict=True))

    def is_spared(others: ir.Value, rivals: ir.Value) -> ir.Value:
        """For each of `others`, whether no better one among `rivals` suppresses it."""
        rivals = w.upright(rivals)

        def paired(op_type: str, better: ir.Value, worse: ir.Value) -> ir.Value:
            return w.op(op_type, w.op("Gather", better, rivals), w.op("Gather", worse, others))

        spans = [w.op("Sub", paired("Min", *high), paired("Max", *low)) for low, high in bounds]
        shared = w.op("Mul", *(w.op("Max", span, w.real(0)) for span in spans))
        iou = w.op("Div", shared, w.op("Sub", paired("Add", areas, areas), shared))
        hits = w.op("And", w.op(test, iou, w.real(threshold)), w.op("Less", rivals, others))
        if boxes.classes is not None:
            hits = w.op("And", hits, paired("Equal", boxes.classes, boxes.classes))
        counts = w.op("ReduceSum", w.op("Cast", hits, to=w.element), w.constant([0]), keepdims=0)
        return w.op("Equal", counts, w.real(0))

    def has_any(vector: ir.Value) -> ir.Value:
        return w.op("Greater", w.op("Size", vector), w.constant(0))

    def one_round(_round: ir.Value, _go_on: ir.Value, undecided: ir.Value, kept: ir.Value) -> list[ir.Value]:
        best = w.slice(undecided, 0, _ROUND_BOXES)
        certain = w.op("Compress", best, is_spared(best, best), axis=0)
        marks = w.op("Expand", w.constant(True, "bool"), w.op("Shape", certain))
        kept = w.op("ScatterElements", kept, certain, marks)
        is_open = w.op("And", is_spared(undecided, certain), w.op("Not", w.op("Gather", kept, undecided)))
        undecided = w.op("Compress", undecided, is_open, axis=0)
        return [has_any(undecided), undecided, kept]

    integer, flag = ir.DataType.INT64, ir.DataType.BOOL
    state = [(integer, []), (flag, []), (integer, [None]), (flag, [None])]
    body = w.nested([w.parameter(element, shape) for element, shape in state], one_round)
    everyone = w.op("Range", w.constant(0), w.op("Size", areas), w.constant(1))
    nobody = w.op("Expand", w.constant(False, "bool"), w.op("Shape", areas))
    return w.op_with_outputs(2, "Loop", w.constant(END), has_any(everyone), everyone, nobody, body=body)[1]
