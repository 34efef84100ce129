import cv2
import numpy as np
import pytest

from splitwire import InferenceError, SpecError
from splitwire_common.heads import Postprocessor
from splitwire_common.nms import suppress
from splitwire_common.spec import ModelSpec
from splitwire_common.tensors import TensorSpec


def detect(head, outputs, size=(32, 16), labels=(), **nms):
    spec = ModelSpec.model_validate({"input": {"size": size}, "head": head, "nms": nms, "labels": labels})
    outputs = {name: np.asarray(array, np.float32) for name, array in outputs.items()}
    specs = [TensorSpec(name=name, dtype="float32", shape=array.shape) for name, array in outputs.items()]
    return Postprocessor(spec, specs)(outputs)


YOLOX = {"type": "yolox", "strides": [8, 16]}


def yolox_table():
    """Eight cells of stride 8, then two of stride 16. Two classes."""
    table = np.zeros((1, 10, 7))
    table[0, 6] = [0.5, 0.25, np.log(2), 0, 0.8, 0.5, 1]
    table[0, 9] = [0, 0.5, 0, 0, 0.5, 0.9, 0]
    return table


def test_yolox_decodes_cells_of_a_wide_input():
    found = detect(YOLOX, {"out": yolox_table()})
    assert found.class_ids.tolist() == [1, 0]
    np.testing.assert_allclose(found.scores, [0.8, 0.45])
    np.testing.assert_allclose(found.boxes, [[12, 6, 28, 14], [8, 0, 24, 16]], atol=1e-5)


@pytest.mark.parametrize(
    ("nms", "class_ids"),
    [
        ({"multi_label": True}, [1, 0, 0]),
        ({"multi_label": True, "per_class": False}, [1, 0]),
        ({"per_class": False, "iou": 0.3}, [1]),
        ({"max_detections": 1}, [1]),
        ({"min_score": 0.9}, []),
    ],
)
def test_nms_settings(nms, class_ids):
    assert detect(YOLOX, {"out": yolox_table()}, **nms).class_ids.tolist() == class_ids


def test_detr_never_reports_its_no_object_class():
    logits = np.log([[[0.1, 0.6, 0.3], [0.05, 0.05, 0.9]]])
    found = detect({"type": "detr"}, {"pred_boxes": [[[0.5, 0.5, 0.5, 0.25], [0.1] * 4]], "logits": logits})
    assert found.class_ids.tolist() == [1]
    np.testing.assert_allclose(found.scores, [0.6], rtol=1e-6)
    np.testing.assert_allclose(found.boxes, [[8, 6, 24, 10]])


@pytest.mark.parametrize(("row", "column", "value"), [(0, 4, np.nan), (6, 0, np.inf), (6, 5, np.inf)])
def test_outputs_that_are_not_finite_are_an_error_and_not_an_empty_scene(row, column, value):
    table = yolox_table()
    table[0, row, column] = value
    with pytest.raises(InferenceError):
        detect(YOLOX, {"out": table})


@pytest.mark.parametrize(
    ("head", "labels", "message"),
    [
        ({"type": "yolox"}, (), r"needs an output of 1x11x.*'out' \(float32 1x10x7\)"),
        (YOLOX | {"output": "boxes"}, (), "no output 'boxes'; set head.output to one of 'out'"),
        (YOLOX | {"stride": [8]}, (), "did you mean 'strides'"),
        ({"type": "yolo"}, (), "no head 'yolo'"),
        (YOLOX, ("a", "b", "c"), "2 classes, but there are 3 labels"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(head, labels, message):
    with pytest.raises(SpecError, match=message):
        detect(head, {"out": yolox_table()}, labels=labels)


@pytest.mark.parametrize("seed", range(5))
def test_nms_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    corners, sizes = random.uniform(0, 50, (300, 2)), random.uniform(5, 40, (300, 2))
    scores, groups = random.uniform(0.1, 1, 300).astype(np.float32), random.integers(0, 3, 300)
    expected = cv2.dnn.NMSBoxesBatched(np.hstack([corners, sizes]).tolist(), scores, groups, 0, 0.4)
    kept = suppress(np.hstack([corners, corners + sizes]), scores, groups, 0.4, 300)
    assert kept.tolist() == list(expected)
