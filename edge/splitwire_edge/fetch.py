"""Gets a model's manifest and the edge's files from the server, unless the cache has them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from splitwire_common.codecs.packing import unpack
from splitwire_common.errors import ServerError, ServerUnavailableError, TensorError
from splitwire_common.event_loop import within
from splitwire_common.limits import MAX_MANIFEST_BYTES
from splitwire_common.manifest import Manifest, parse_manifest
from splitwire_common.progress import Progress
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import inference_pb2_grpc as rpc
from splitwire_edge.cache import FileCache, is_sha256
from splitwire_edge.retry import backoff_waits_s
from splitwire_edge.statuses import error_from_status, unreachable

T = TypeVar("T")


@dataclass(frozen=True)
class ModelVersion:
    name: str
    digest: str
    manifest: Manifest


@dataclass(frozen=True)
class Fetcher:
    stub: rpc.SplitInferenceStub
    address: str
    cache: FileCache
    # For how long a server that cannot be reached is tried again.
    connect_timeout_s: float
    # For how long a server that has been reached may stay silent.
    timeout_s: float
    progress: Progress

    async def model(self, name: str) -> ModelVersion:
        digest = self.cache.last_digest(self.address, name)
        content = self.cache.get(digest) if digest else None
        request = pb.GetModelRequest(name=name, cached_digest=digest if content else "")
        response = await self._retrying(lambda: self.stub.GetModel(request, timeout=self.timeout_s))
        if content is None or response.digest != digest:
            if not is_sha256(response.digest):
                raise ServerError(f"the server at {self.address} sent a malformed digest")
            try:
                content = unpack(response.packed_manifest, "it", min_bytes=1, max_bytes=MAX_MANIFEST_BYTES)
            except TensorError as error:
                raise ServerError(f"the server at {self.address} sent a bad manifest: {error}") from error
            await asyncio.to_thread(self.cache.put, response.digest, content)
            await asyncio.to_thread(self.cache.remember_digest, self.address, name, response.digest)
        manifest = parse_manifest(content, f"the bundle of {response.name} at {self.address}")
        return ModelVersion(response.name, response.digest, manifest)

    async def files(self, version: ModelVersion, sha256s: Iterable[str]) -> None:
        """Afterwards the cache has them all. A download that breaks resumes at the file that it was in."""
        absent = await asyncio.to_thread(lambda: [s for s in sorted(sha256s) if self.cache.get(s) is None])
        missing = {sha256: version.manifest.file_sizes[sha256] for sha256 in absent}
        total_bytes = sum(missing.values())
        while missing:
            await self._retrying(lambda: self._download(version, missing, total_bytes))

    async def _download(self, version: ModelVersion, missing: dict[str, int], total_bytes: int) -> None:
        """Takes each finished file out of `missing`. Raises only if it could finish none."""
        count, done_bytes = len(missing), total_bytes - sum(missing.values())
        call = self.stub.Download(pb.DownloadRequest(digest=version.digest, file_sha256s=missing))
        try:
            for sha256, size in list(missing.items()):
                content = bytearray()
                while True:
                    response = await within(self.timeout_s, call.read())
                    if response is grpc.aio.EOF or response.file_sha256 != sha256:
                        raise ServerError(
                            f"the server at {self.address} did not send all of file {sha256[:12]}"
                        )
                    content += response.chunk
                    done_bytes += len(response.chunk)
                    self.progress(f"Downloading the top net of {version.name}", done_bytes, total_bytes)
                    if len(content) >= size:
                        break
                await asyncio.to_thread(self.cache.put, sha256, bytes(content))
                del missing[sha256]
        except (grpc.aio.AioRpcError, asyncio.TimeoutError):
            if len(missing) == count:
                raise
        finally:
            call.cancel()

    async def _retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        deadline = time.monotonic() + self.connect_timeout_s
        waits_s = backoff_waits_s()
        while True:
            try:
                return await attempt()
            except asyncio.TimeoutError:
                raise unreachable(self.address, f"it was silent for {self.timeout_s:g} s") from None
            except grpc.aio.AioRpcError as status:
                error = error_from_status(self.address, status)
            remaining_s = deadline - time.monotonic()
            if not isinstance(error, ServerUnavailableError) or remaining_s <= 0:
                raise error
            await asyncio.sleep(min(next(waits_s), remaining_s))
