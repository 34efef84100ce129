import numpy as np
import pytest

from splitwire import BundleError, Client
from splitwire_edge.cache import FileCache
from tests.graphs import save_model, scene, split_raw
from tests.servers import Relay, server

WEIGHT_BYTES = 4 * 256 * 256


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The top net has three large weights, and the bottom net a fourth."""
    text = """g (float[1,3,4,4] x) => (float[] y) {
        a = Conv(x, w0)  b = Conv(a, w1)  c = Conv(b, w2)  d = Conv(c, w3)  y = Conv(d, w4) }"""
    weights = {f"w{index}": (256, 256 if index else 3, 1, 1) for index in range(5)}
    with server(
        split_raw(save_model(tmp_path_factory.mktemp("wide") / "wide.onnx", text, **weights), "d")
    ) as at:
        yield at


def downloaded(relay, **options):
    """In units of one large weight, with the model's output."""
    before = relay.bytes_down
    with Client(relay.address, **options) as client:
        count = (relay.bytes_down - before) / WEIGHT_BYTES
        return count, client.infer(scene(red=0))["y"]


def test_only_the_top_net_is_downloaded_and_only_once(address):
    with Relay(address) as relay:
        assert 3 < downloaded(relay)[0] < 3.1
        assert downloaded(relay)[0] < 0.005
        assert downloaded(relay, codec="lossless")[0] < 0.01


def test_a_damaged_cache_is_mended(address, cache_dir, caplog):
    with Relay(address) as relay:
        _, expected = downloaded(relay)
        for path in filter(lambda path: path.is_file(), cache_dir.rglob("*")):
            path.write_bytes(b"\xff" + path.read_bytes()[1:])
        count, actual = downloaded(relay)
    assert count > 3
    assert "will be downloaded again" in caplog.text
    np.testing.assert_array_equal(actual, expected)


def test_a_broken_download_resumes_at_the_file_it_was_in(address):
    reports = []
    with Relay(address) as relay:
        relay.cut_after_bytes_down = 2.9 * WEIGHT_BYTES
        count, _ = downloaded(relay, progress=lambda task, done, total: reports.append((done, total)))
        assert relay.connections == 2
    assert 3.5 < count < 4.1
    assert reports[-1][0] == reports[-1][1] > 3 * WEIGHT_BYTES


def test_content_that_does_not_match_its_hash_is_not_kept(cache_dir):
    with pytest.raises(BundleError, match="does not match"):
        FileCache(cache_dir).put("0" * 64, b"content")
    assert not cache_dir.exists()


def test_an_unwritable_cache_names_the_remedy(address, cache_dir):
    cache_dir.write_text("a file is in the way")
    with pytest.raises(BundleError, match="SPLITWIRE_CACHE_DIR"):
        Client(address).infer(scene())
