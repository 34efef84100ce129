"""The RPCs of splitwire.v1.SplitInference."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeAlias

import grpc

from splitwire_cloud.edge_health import HealthLog
from splitwire_cloud.histories import Histories
from splitwire_cloud.served_model import ServedModel
from splitwire_common.errors import BundleError
from splitwire_common.wire import inference_pb2 as pb

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Small, so that on a slow link a chunk arrives well within the edge's time-out.
_CHUNK_BYTES = 32 * 1024


class InferenceService:
    def __init__(self, models: Sequence[ServedModel], window: int, max_message_bytes: int) -> None:
        self._by_name = {model.bundle.name: model for model in models}
        self._by_digest = {model.bundle.digest: model for model in models}
        self._window, self._max_message_bytes = window, max_message_bytes

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        names = sorted(self._by_name)
        name = request.name or (names[0] if len(names) == 1 else "")
        if name not in self._by_name:
            problem = f"has no model {name!r:.200}" if name else "has several models, so name one"
            await context.abort(grpc.StatusCode.NOT_FOUND, f"{problem}; it serves {', '.join(names):.2000}")
        model = self._by_name[name]
        is_cached = request.cached_digest == model.bundle.digest
        return pb.GetModelResponse(
            name=name, digest=model.bundle.digest, packed_manifest=b"" if is_cached else model.packed_manifest
        )

    async def Download(
        self, request: pb.DownloadRequest, context: Context
    ) -> AsyncIterator[pb.DownloadResponse]:
        bundle = (await self._model_with(request.digest, "", context)).bundle
        for sha256 in dict.fromkeys(request.file_sha256s):
            if sha256 not in bundle.manifest.file_sizes:
                await context.abort(
                    grpc.StatusCode.INVALID_ARGUMENT, f"the bundle has no file {sha256!r:.80}"
                )
            try:
                content = await asyncio.to_thread(bundle.read, sha256)
            except BundleError:
                await context.abort(
                    grpc.StatusCode.DATA_LOSS,
                    f"its bundle of {bundle.name} changed on disk; restart the server",
                )
            for start in range(0, len(content) or 1, _CHUNK_BYTES):
                yield pb.DownloadResponse(file_sha256=sha256, chunk=content[start : start + _CHUNK_BYTES])

    async def Infer(self, requests: AsyncIterator[pb.InferRequest], context: Context) -> None:
        first = await anext(requests, None)
        if first is None:
            return
        if first.HasField("health"):
            HealthLog().record(first.health)
            return
        if not first.HasField("hello"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream must start with Hello")
        model = await self._model_with(first.hello.digest, first.hello.model_name, context)
        histories = model.new_histories()
        welcome = pb.Welcome(
            window=self._window,
            max_message_bytes=self._max_message_bytes,
            max_chains=histories.limit,
            takes_health=True,
        )
        await context.write(pb.InferResponse(welcome=welcome))
        await _answer_frames(model, histories, requests, context, self._window)

    async def _model_with(self, digest: str, name: str, context: Context) -> ServedModel:
        if digest not in self._by_digest:
            candidates = {name: self._by_name[name]} if name in self._by_name else self._by_name
            served = ", ".join(f"{name} {model.bundle.digest[:12]}" for name, model in candidates.items())
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the edge has the top net of bundle {digest[:12]}, but the server has {served:.2000}",
            )
        return self._by_digest[digest]


async def _answer_frames(
    model: ServedModel,
    histories: Histories,
    requests: AsyncIterator[pb.InferRequest],
    context: Context,
    window: int,
) -> None:
    """Holds at most `window` frames. Beyond that it stops reading, and HTTP/2 slows the sender."""
    slots = asyncio.Semaphore(window)
    writing, health = asyncio.Lock(), HealthLog()
    answering: set[asyncio.Task[None]] = set()

    async def answer(frame: pb.Frame) -> None:
        try:
            response = pb.InferResponse(result=await model.answer(frame, histories))
            async with writing:
                await context.write(response)
        finally:
            slots.release()

    def forget(task: asyncio.Task[None]) -> None:
        answering.discard(task)
        if not task.cancelled():
            task.exception()  # A write fails only when the edge has left, which ends the stream anyway.

    try:
        while await slots.acquire() and (request := await anext(requests, None)) is not None:
            if request.HasField("health"):
                health.record(request.health)
                slots.release()
                continue
            if not request.HasField("frame"):
                await context.abort(
                    grpc.StatusCode.INVALID_ARGUMENT, "after Hello, a stream carries only frames and health"
                )
            # Tasks start in the order of their creation, which keeps each chain in order.
            task = asyncio.create_task(answer(request.frame))
            answering.add(task)
            task.add_done_callback(forget)
        await asyncio.gather(*answering, return_exceptions=True)
    finally:
        for task in answering:
            task.cancel()
