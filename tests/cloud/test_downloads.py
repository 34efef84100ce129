"""A fleet that fetches a new version all at once."""

import grpc
import pytest

from splitwire_common.bundle import Bundle
from splitwire_common.errors import BundleError
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import inference_pb2_grpc as rpc
from tests.cloud.support import TIMEOUT_S
from tests.servers import wait_until

# Far more than HTTP/2 takes on before the client reads.
LARGE = bytes(range(256)) * 65536


@pytest.fixture
def download(serve, squares):
    site = serve()
    with Bundle(squares) as bundle:
        request = pb.DownloadRequest(
            digest=site.digest, file_sha256s=[next(iter(bundle.manifest.file_sizes))]
        )

    def start():
        channel = site.channel(("grpc.http2.bdp_probe", 0))
        return rpc.SplitInferenceStub(channel).Download(request, timeout=TIMEOUT_S)

    return start


def test_downloads_of_one_file_share_one_copy_which_goes_with_the_last(download, monkeypatch):
    reads, freed = [], []

    class Content(bytes):
        def __del__(self):
            freed.append(True)

    monkeypatch.setattr(Bundle, "read", lambda _, sha256: reads.append(sha256) or Content(LARGE))
    leaves, *stay = calls = [download() for _ in range(3)]
    starts = [next(call).chunk for call in calls]
    assert len(reads) == 1
    leaves.cancel()
    for start, call in zip(starts[1:], stay, strict=True):
        assert start + b"".join(response.chunk for response in call) == LARGE
    wait_until(lambda: freed)


def test_a_read_that_failed_is_not_remembered(download, monkeypatch):
    def fail(*_):
        raise BundleError("closed")

    with monkeypatch.context() as patch:
        patch.setattr(Bundle, "read", fail)
        with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
            list(download())
    assert list(download())
