"""An old client's bytes go to today's server, and an old server's bytes to today's client.

Whatever today's code sends is read with the old schema, as the old peer would read it.
"""

import grpc
import numpy as np
import pytest
import zstandard

import splitwire
from tests.calibration_support import CHANNELS
from tests.compatibility.golden import (
    FIRST_PREDICTED,
    KEY,
    SCENES,
    SECOND_PREDICTED,
    assert_doubled,
    assert_finds,
    notes,
    run_program,
)
from tests.compatibility.recording import Recording, raw_channel, raw_server

DETECTING = ["lossless", "int8", "video", "further cut", "picture", "lost reference"]
FAILING = {
    "damaged frame": (splitwire.TensorError, "'crossing' is damaged"),
    "unknown model": (splitwire.ModelNotFoundError, "no model 'absent'"),
    "wrong token": (splitwire.ServerError, "token is unknown"),
}


@pytest.fixture(scope="module")
def old(release):
    return Recording(release / "wire.json")


def test_the_recording_holds_predicted_frames_and_errors(old):
    def messages(name, side, parse):
        return [parse(old.calls[name][-1], each) for each in getattr(old.calls[name][-1], side)[1:]]

    starts = [request.frame.parts[0].data[0] for request in messages("video", "requests", old.request)]
    assert starts == [KEY, FIRST_PREDICTED, SECOND_PREDICTED]
    codes = [reply.result.error.code for reply in messages("lost reference", "responses", old.response)]
    assert codes == [0, 0, 4, 0]


def meaning(name, responses):
    """What an old client acts on: exact values, and floats."""
    if name == "GetModel":
        unpack = zstandard.ZstdDecompressor().decompress
        return [(r.name, r.digest, r.packed_manifest and unpack(r.packed_manifest)) for r in responses], []
    if name == "Download":
        return [(r.file_sha256, byte) for r in responses for byte in r.chunk], []
    welcome = responses[0].welcome
    exact, floats = [min(n, 1) for n in (welcome.window, welcome.max_message_bytes, welcome.max_chains)], []
    for result in sorted((r.result for r in responses[1:]), key=lambda r: (r.frame_id, -r.error.code)):
        found, tensors = result.detections, result.tensors.tensors
        # Equal scores come in any order.
        order = np.argsort(found.class_ids[:])
        exact += [result.frame_id, result.WhichOneof("outcome"), result.error.code, sorted(found.class_ids)]
        exact += [(tensor.name, tensor.dtype, list(tensor.shape)) for tensor in tensors]
        floats += [*np.array(found.scores)[order], *np.reshape(found.boxes_xyxy, (-1, 4))[order].flat]
        floats += [value for tensor in tensors for value in np.frombuffer(tensor.data, tensor.dtype)]
    return exact, floats


@pytest.mark.parametrize("program", [*DETECTING, "raw", *FAILING, "upkeep"])
def test_todays_server_answers_an_old_client_as_before(old, golden_server, program):
    # JPEG decoders differ in the last bit.
    tolerance = 0.1 if program == "picture" else 1e-3
    with raw_channel(golden_server) as channel:
        for call in old.calls[program]:
            running = call.start(channel, call.requests)
            if call.status != "OK":
                assert running.code().name == call.status
                continue
            now, before = (
                meaning(call.name, [old.response(call, content) for content in contents])
                for contents in (running, call.responses)
            )
            assert now[0] == before[0]
            assert now[1] == pytest.approx(before[1], abs=tolerance)


def envelope(request):
    """What an old server acts on. The bitstream has golden files of its own, and its encoder may improve."""
    frame = request.frame
    sizes = [zstandard.frame_content_size(part.data) for part in frame.parts if part.name]
    return (
        (request.WhichOneof("kind"), request.hello.digest, request.hello.timeout_ms),
        (frame.route, frame.level, frame.raw, bool(frame.chain)),
        [getattr(frame, name) if frame.HasField(name) else None for name in ("min_score", "nms_iou")],
        ([part.name for part in frame.parts], sizes),
        [part.data[0] >> 6 for part in frame.parts if not part.name],
        (frame.picture.width, frame.picture.height, frame.picture.data[:3]),
    )


def features(codec, data):
    """A part as version 1 defines it, by channel."""
    content = np.frombuffer(zstandard.ZstdDecompressor().decompress(data), np.uint8)
    if codec == "lossless":
        return content.reshape(4, -1).T.copy().view("<f4").reshape(CHANNELS, -1)
    lowest, step = content[: 8 * CHANNELS].view("<f4").reshape(2, CHANNELS, 1)
    return lowest + step * content[8 * CHANNELS :].reshape(CHANNELS, -1)


class OldServer:
    """Gives the recorded answers. `requests` pairs what it got with what the old client had sent."""

    def __init__(self, old, program):
        self._old, self._stream, self.requests = old, old.calls[program][-1], []
        self._calls = [call for calls in old.calls.values() for call in calls]

    def answer(self, call, requests, context):
        return {"GetModel": self._model, "Download": self._files, "Infer": self._infer}[call.name](
            call, requests, context
        )

    def _recorded(self, call):
        return [c for c in self._calls if (c.method, c.authorization) == (call.method, call.authorization)]

    def _model(self, call, requests, context):
        name = self._old.request(call, next(requests)).name
        first = next(c for c in self._recorded(call) if self._old.request(c, *c.requests).name == name)
        if first.status != "OK":
            context.abort(grpc.StatusCode[first.status], first.details)
        yield from first.responses

    def _files(self, call, requests, context):
        chunks = [content for each in self._recorded(call) for content in each.responses]
        for sha256 in self._old.request(call, next(requests)).file_sha256s:
            yield from (chunk for chunk in chunks if self._old.response(call, chunk).file_sha256 == sha256)

    def _infer(self, call, requests, context):
        assert self._stream in self._recorded(call)
        for before, answer in zip(self._stream.requests, self._stream.responses, strict=True):
            request, response = self._old.request(call, next(requests)), self._old.response(call, answer)
            self.requests.append((request, self._old.request(call, before)))
            if request.HasField("frame"):
                response.result.frame_id = request.frame.id
            yield response.SerializeToString()


@pytest.fixture
def against_old_server(old, release, cache_dir):
    def run(program):
        old_server = OldServer(old, program)
        with raw_server(old_server.answer) as address:
            outcome = run_program(program, address, notes(release)["token"], cache_dir)
        for now, before in old_server.requests:
            assert envelope(now) == envelope(before)
            if program in ("lossless", "int8") and now.HasField("frame"):
                found, expected = (features(program, each.frame.parts[0].data) for each in (now, before))
                # One step of int8, for a value that another processor rounds the other way.
                assert (
                    np.abs(found - expected) <= np.ptp(expected, axis=1, keepdims=True) / 250 + 1e-4
                ).all()
        return outcome

    return run


@pytest.mark.parametrize("program", DETECTING)
def test_todays_client_gets_its_boxes_from_an_old_server(against_old_server, program):
    scenes = SCENES if program in ("video", "lost reference") else SCENES[:1]
    for found, cells in zip(against_old_server(program), scenes, strict=True):
        assert_finds(found.to_dict(), *cells)


def test_todays_client_gets_raw_tensors_from_an_old_server(against_old_server):
    assert_doubled(against_old_server("raw"))


@pytest.mark.parametrize("program", FAILING)
def test_todays_client_understands_an_old_servers_errors(against_old_server, program):
    error, (kind, message) = against_old_server(program), FAILING[program]
    assert type(error) is kind
    assert message in str(error)
