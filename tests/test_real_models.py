"""Trained models on real photos, with the two halves in separate processes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import splitwire
from tests.assets import asset
from tests.detr_support import detr_checkpoint
from tests.mxnet_support import require_mxnet
from tests.servers import ServerProcess, run_cli


def overlap(box, others):
    others = np.reshape(others, (-1, 4))
    shared = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(
        axis=1
    )
    return shared / (np.prod(box[2:] - box[:2]) + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared)


def count_reproduced(expected_rows, found):
    """Each of our boxes may stand for one reference box only."""
    is_free = np.ones(len(found["scores"]), bool)
    for class_id, _, *box in expected_rows:
        overlaps = (
            overlap(np.array(box), found["boxes"]) * is_free * (np.array(found["class_ids"]) == class_id)
        )
        if overlaps.max(initial=0) > 0.85:
            is_free[overlaps.argmax()] = False
    return int((~is_free).sum())


def test_yolox_with_int8_and_mxnet_reproduces_the_reference(tmp_path):
    require_mxnet()
    reference = json.loads(asset("reference/yolox-nano.json").read_text())
    model, bundle = asset("models/onnx/yolox-nano"), tmp_path / "yolox.splitwire"
    splitwire.split(model / "yolox_nano.onnx", bundle, preset="yolox", labels=model / "coco.names")
    with ServerProcess(bundle, "--runtime", "mxnet", "--threads", 1, log=tmp_path / "log") as server:
        options = ["--server", server.address, "--codec", "int8", "--threads", 1, "--json"]
        result = run_cli("detect", asset(reference["images_in"]), *options)
    assert result.returncode == 0, result.stderr
    assert "the bottom net runs in mxnet" in (tmp_path / "log").read_text()
    found = {Path(row["source"]).name: row for row in map(json.loads, result.stdout.splitlines())}
    expected = reference["detections"]
    total = sum(map(len, expected.values()))
    reproduced = sum(count_reproduced(rows, found[name]) for name, rows in expected.items())
    mean_bytes = np.mean([row["wire_bytes"] for row in found.values()])
    print(f"reproduced {reproduced} of {total} boxes, with {mean_bytes:.0f} bytes a frame")
    assert reproduced >= 0.95 * total
    assert sum(len(row["scores"]) for row in found.values()) <= 1.05 * total


def test_the_demo_finds_what_is_in_its_photos_with_detr_in_mxnet(tmp_path):
    require_mxnet()
    detr_checkpoint()
    result = run_cli("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "the bottom net runs in mxnet" in result.stderr
    _, astronaut, coffee, cat, timings, _ = result.stdout.split("\n\n")
    for report, label in ((astronaut, "person"), (coffee, "cup"), (cat, "cat")):
        assert label in report.split()
        assert "bytes sent" in report
    assert "backbone.features (float32 1x256x16x16)" in result.stdout
    assert "cloud: bottom net" in timings
    assert Image.open(tmp_path / "splitwire-demo" / "astronaut.jpg").size == (512, 512)


@pytest.mark.parametrize("command", [["demo"], ["split", "facebook/detr-resnet-50", "-o", "detr"]])
def test_offline_the_message_says_what_is_missing_and_how_to_supply_it(command, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = run_cli(*command, cwd=tmp_path, env=offline)
    assert result.returncode == 1
    assert "model.safetensors" in result.stderr.splitlines()[-1]
    assert "--weights FOLDER" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
