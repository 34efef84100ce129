"""How much a change in each score and box matters to the detections."""

import numpy as np

from splitwire_common.tensors import Array
from splitwire_splitter.evaluation.matching import box_ious

# Candidates below this part of the score at which they would be reported do not count at all.
NEGLIGIBLE_PART = 1 / 6
# A box's edge that moves by a hundredth of its size counts like this many hundredths of score.
_BOX_WEIGHT = 2.0
_SMALLEST_SIDE_PIXELS = 4
_SAME_OBJECT_IOU = 0.5
_MOST_CANDIDATES = 1000


def stakes(boxes_xyxy: Array, scores: Array, class_ids: Array, label_score: float) -> tuple[Array, Array]:
    """Weights for N scores and N x 4 box edges, before NMS or after it."""
    shares = np.zeros(len(scores))
    best = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
    best = best[(scores[best] > NEGLIGIBLE_PART * label_score) & (class_ids[best] >= 0)]
    # The candidates for one object share its weight, most of which goes to the one that NMS will keep.
    is_rival = box_ious(boxes_xyxy[best], boxes_xyxy[best]) > _SAME_OBJECT_IOU
    is_rival = (is_rival & (class_ids[best, None] == class_ids[best])) | np.eye(len(best), dtype=bool)
    strengths = scores[best].astype(np.float64) ** 4
    shares[best] = np.sqrt(strengths / (is_rival @ strengths))
    nearness = np.clip(scores / label_score, 0, 1)
    sides = np.tile(np.maximum(boxes_xyxy[:, 2:] - boxes_xyxy[:, :2], _SMALLEST_SIDE_PIXELS), 2)
    return shares * nearness, (_BOX_WEIGHT * shares * nearness**3)[:, None] / sides
