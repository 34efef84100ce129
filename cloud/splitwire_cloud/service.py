"""The RPCs of splitwire.v1.SplitInference."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from splitwire_cloud.devices import StreamLimitError
from splitwire_cloud.replica import Replica
from splitwire_cloud.repository import Version
from splitwire_cloud.served_model import Caller
from splitwire_cloud.shared_files import SharedFiles
from splitwire_cloud.stream import MALFORMED, NOT_ACCEPTED, Context, Stream
from splitwire_common.errors import BundleError, ModelNotFoundError
from splitwire_common.event_loop import within
from splitwire_common.wire import inference_pb2 as pb

_Code = grpc.StatusCode
# Small, so that on a slow link a chunk arrives well within the edge's time-out.
_CHUNK_BYTES = 32 * 1024


class InferenceService:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._files = replica, SharedFiles()

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        try:
            version = self._replica.repository.find(request.name)
        except ModelNotFoundError as error:
            await context.abort(_Code.NOT_FOUND, str(error))
        manifest = b"" if request.cached_digest == version.digest else version.packed_manifest
        self._replica.metrics.downloaded.labels(version.name).inc(len(manifest))
        return pb.GetModelResponse(name=version.name, digest=version.digest, packed_manifest=manifest)

    async def Download(self, request: pb.DownloadRequest, context: Context) -> None:
        version = await self._version_with(request.digest, "", context)
        async with self._admitted(context):
            for sha256 in dict.fromkeys(request.file_sha256s):
                if sha256 not in version.bundle.manifest.file_sizes:
                    await context.abort(_Code.INVALID_ARGUMENT, f"the bundle has no file {sha256!r:.80}")
                try:
                    await self._send_file(version, sha256, context)
                except BundleError:
                    await context.abort(_Code.FAILED_PRECONDITION, f"{version.name} has just been unloaded")

    async def Infer(self, requests: AsyncIterator[pb.InferRequest], context: Context) -> None:
        replica = self._replica

        def on_health(health: pb.Health) -> None:
            replica.devices.record_health(replica.security.device_of(context), health)

        async with self._admitted(context) as device:
            first = await within(replica.config.client_timeout_s, anext(requests, None))
            if first is None:
                return
            if first.HasField("health"):
                on_health(first.health)
                return
            if not first.HasField("hello"):
                await context.abort(_Code.INVALID_ARGUMENT, "a stream must start with Hello")
            hello = first.hello
            model = replica.models[(await self._version_with(hello.digest, hello.model_name, context)).digest]
            caller = Caller(device, hello.timeout_ms / 1000 or None, model.new_histories())
            stream = Stream(model, caller, context, replica.config, replica.metrics, on_health)
            with replica.holding(stream):
                code, details = await stream.run(requests)
        if code != _Code.OK:
            await context.abort(code, details)

    async def _send_file(self, version: Version, sha256: str, context: Context) -> None:
        replica = self._replica
        downloaded = replica.metrics.downloaded.labels(version.name)
        async with self._files.holding(version.bundle, sha256) as content:
            for start in range(0, len(content) or 1, _CHUNK_BYTES):
                if not replica.security.is_still_allowed(context):
                    await context.abort(*NOT_ACCEPTED)
                response = pb.DownloadResponse(
                    file_sha256=sha256, chunk=content[start : start + _CHUNK_BYTES]
                )
                await within(replica.config.client_timeout_s, context.write(response))
                downloaded.inc(len(response.chunk))

    @contextlib.asynccontextmanager
    async def _admitted(self, context: Context) -> AsyncIterator[str]:
        """Gives the device. Its place is free again before a status is sent, which a client can hold up."""
        replica = self._replica
        device = replica.device_of(context)
        try:
            if replica.is_draining:
                raise StreamLimitError("it is shutting down", "draining")
            with replica.devices.stream(device):
                yield device
        except StreamLimitError as error:
            replica.metrics.streams_refused.labels(error.reason).inc()
            await context.abort(_Code.UNAVAILABLE, str(error))
        except asyncio.TimeoutError:
            await context.abort(_Code.DEADLINE_EXCEEDED, "the client neither writes nor reads")
        except DecodeError:
            await context.abort(*MALFORMED)

    async def _version_with(self, digest: str, name: str, context: Context) -> Version:
        repository = self._replica.repository
        if (version := repository.with_digest(digest)) is None:
            defaults = repository.defaults()
            candidates = {name: defaults[name]} if name in defaults else defaults
            served = ", ".join(f"{name} {other.digest[:12]}" for name, other in candidates.items()) or "none"
            await context.abort(
                _Code.FAILED_PRECONDITION,
                f"the edge has the top net of bundle {digest[:12]}, but the server has {served:.2000}",
            )
        return version
