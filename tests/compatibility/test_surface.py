"""Today's public names and messages, against those that have been promised."""

import shutil

import pytest

import splitwire
from splitwire._cli import build_parser
from tests.compatibility import declared
from tests.compatibility.record import (
    COMMAND,
    PROTO,
    PROTO_BASELINE,
    SURFACES,
    complaint,
    promised,
    proto_breaks,
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "outputs")) for name in SURFACES]
)
def test_the_surface_is_as_promised(name):
    if problem := complaint(promised(name), set(SURFACES[name]())):
        pytest.fail(problem, pytrace=False)


def detect_with(signature):
    exec(f"def detect(self, {signature}): pass", namespace := {})
    return namespace["detect"]


DETECT = 'image, *, min_score=None, nms_iou=None, level=None, channel_order="rgb"'


@pytest.mark.parametrize(
    ("signature", "verdict"),
    [
        (f"{DETECT}, zones=None", COMMAND),
        (f"{DETECT}, zones", "This breaks"),
        (DETECT.replace("image", "picture"), "This breaks"),
        (DETECT.replace("image", "camera, image"), "This breaks"),
        (DETECT.replace("rgb", "bgr"), "This breaks"),
        (DETECT.replace(" level=None,", ""), "This breaks"),
    ],
)
def test_a_changed_method_is_told_from_an_extended_one(monkeypatch, signature, verdict):
    monkeypatch.setattr(splitwire.Client, "detect", detect_with(DETECT))
    before = set(declared.python_api())
    monkeypatch.setattr(splitwire.Client, "detect", detect_with(signature))
    assert verdict in complaint(before, set(declared.python_api()))


@pytest.mark.parametrize(("is_required", "verdict"), [(False, COMMAND), (True, "This breaks")])
def test_a_new_flag_is_a_break_only_if_it_is_required(is_required, verdict):
    parser = build_parser()
    before = set(declared.command_line(parser))
    parser.add_argument("--site", required=is_required)
    assert verdict in complaint(before, set(declared.command_line(parser)))


def test_the_protocol_keeps_all_that_it_had():
    assert proto_breaks() == ""


def test_the_protocols_baseline_is_current():
    def files(folder):
        return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.*")}

    assert files(PROTO_BASELINE) == files(PROTO), f"run `{COMMAND}`, so that the change is protected too"


@pytest.mark.parametrize(
    ("old", "new", "objection"),
    [
        ("uint32 chain = 8;", "uint32 chain = 80;", '"chain" on message "Frame" was deleted'),
        ("float scores = 2;", "double scores = 2;", 'changed type from "float" to "double"'),
        ("CODE_EXPIRED = 6;", "CODE_LATE = 6;", 'changed name from "CODE_EXPIRED"'),
        ("rpc Download(", "rpc Fetch(", 'RPC "Download" on service "SplitInference" was deleted'),
        ("uint32 chain = 8;", "uint32 chain = 8; string camera = 80;", ""),
    ],
)
def test_buf_objects_to_breaks_and_not_to_additions(tmp_path, old, new, objection):
    path = shutil.copytree(PROTO, tmp_path / "proto") / "splitwire/v1/inference.proto"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    breaks = proto_breaks(tmp_path / "proto")
    assert objection in breaks
    assert bool(breaks) == bool(objection)
