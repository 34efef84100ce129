"""Turns what a route or a rival delivered on every frame into a point of its curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from splitwire_common.detections import Detections
from splitwire_common.spec import ModelSpec
from splitwire_common.wire import inference_pb2 as pb
from splitwire_splitter.evaluation.agreement import agreement, as_labels, label_score
from splitwire_splitter.evaluation.matching import same_class_ious
from splitwire_splitter.evaluation.report import Accuracy, Labels, Point
from splitwire_splitter.evaluation.truth import RESAMPLES, Truth, paired_interval


@dataclass
class Delivery:
    """The requests of one pass, and their answers."""

    # The request's fields: level 0 is the default one, and chain 1 links the frames of a video.
    route: int = 0
    level: int = 0
    chain: int = 0
    wire_bytes: list[int] = field(default_factory=list)
    found: list[Detections] = field(default_factory=list)

    def add(self, payload: Mapping[str, bytes] | pb.Picture, found: Detections) -> None:
        # The whole request, numbered as the uplink numbers it.
        frame = pb.Frame(id=len(self.found) + 1, route=self.route, level=self.level, chain=self.chain)
        if isinstance(payload, pb.Picture):
            frame.picture.CopyFrom(payload)
        else:
            frame.parts.extend(pb.Part(name=name, data=data) for name, data in payload.items())
        self.wire_bytes.append(pb.InferRequest(frame=frame).ByteSize())
        self.found.append(found)


class Judge:
    """Raises NoLabelsError if the unsplit model's detections give nothing to agree with."""

    def __init__(self, unsplit: Sequence[Detections], spec: ModelSpec, truth: Truth | None) -> None:
        self._unsplit, self._truth, self._label_score = unsplit, truth, label_score(spec)
        self.references = [as_labels(frame, spec) for frame in unsplit]
        agreement(self.references, unsplit)
        self.labels: Labels | None = None
        if truth:
            ap, self._baseline = truth.measure(unsplit)
            self.labels = Labels(
                classes_by=truth.method,
                categories=truth.category_count,
                boxes=truth.box_count,
                unsplit_ap=ap,
                resamples=RESAMPLES,
            )

    def point(self, delivery: Delivery) -> Point:
        accuracy = None
        if self._truth and self.labels:
            ap, resampled = self._truth.measure(delivery.found)
            interval = paired_interval(resampled, self._baseline)
            accuracy = Accuracy(ap=ap, difference=ap - self.labels.unsplit_ap, interval=interval)
        return Point(
            wire_bytes=float(np.mean(delivery.wire_bytes)),
            agreement=agreement(self.references, delivery.found),
            accuracy=accuracy,
        )

    def drift(self, number: int, found: Detections) -> float:
        """How far one frame's scores and boxes have moved from the unsplit model's.

        It has no thresholds on overlap and no mean over classes, so it ranks settings on a few frames,
        where agreement is mostly noise.
        """
        unsplit, least = self._unsplit[number], self._label_score / 2
        return _drift(unsplit[unsplit.scores > least], found) + _drift(found[found.scores > least], unsplit)


def _drift(these: Detections, others: Detections) -> float:
    ious = same_class_ious(these, others)
    scores = these.scores[:, None]
    # A box is worth nothing from an overlap of 0.5 down, as in COCO's AP.
    costs = np.abs(scores - others.scores) + 2 * scores * (1 - ious)
    return float(np.minimum(costs.min(axis=1, initial=1), these.scores).sum())
