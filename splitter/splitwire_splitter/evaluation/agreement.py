"""Agreement: the accuracy of a route when the unsplit model's own detections are the labels."""

from collections.abc import Sequence

import numpy as np

from splitwire_common.detections import Detections
from splitwire_common.errors import SplitwireError
from splitwire_common.spec import ModelSpec
from splitwire_splitter.evaluation.matching import Matches, average_precision, match

# The least score of the detections that are judged.
FOUND_SCORE = 0.01
_LEAST_LABEL_SCORE = 0.3


class NoLabelsError(SplitwireError):
    """The frames hold nothing to be found, so no accuracy can be measured on them."""


def label_score(spec: ModelSpec) -> float:
    """The unsplit model's detections above this score are the labels."""
    return max(_LEAST_LABEL_SCORE, spec.nms.min_score)


def as_labels(unsplit: Detections, spec: ModelSpec) -> Detections:
    return unsplit[unsplit.scores > label_score(spec)]


def agreement(references: Sequence[Detections], found: Sequence[Detections]) -> float:
    """COCO AP@[.5:.95] x 100, frame by frame against `references`. Raises NoLabelsError if all are empty."""
    return agreement_of([match_reference(*pair) for pair in zip(references, found, strict=True)])


def match_reference(reference: Detections, found: Detections) -> Matches:
    return match(found, reference.class_ids, reference.boxes, np.zeros(len(reference), bool))


def agreement_of(frames: Sequence[Matches]) -> float:
    if not any(len(frame.label_class_ids) for frame in frames):
        raise NoLabelsError(
            f"the unsplit model is sure of no object in these frames ({len(frames)}), so there is nothing "
            "to agree with. Use frames that show what it detects."
        )
    return float(average_precision(frames)[0])
