"""One connection to one server, with a stream for each model version. It ends with its first fault."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from splitwire_common.errors import BundleMismatchError, ServerError, ServerUnavailableError, SplitwireError
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire.messages import error_from_wire
from splitwire_edge.daemon.waiting import Changes
from splitwire_edge.dialling import Dialled, short_call
from splitwire_edge.uplink import Chained, Reply, Uplink

T = TypeVar("T")

_MIN_STALL_S = 2.0
# So many failed inferences in a row are the server's outage, and not the frames' errors.
_MAX_FAILURES, _VERDICT_S = 4, 2.0
_REPORT_S = 10.0


class Session:
    def __init__(self, dialled: Dialled, timeout_s: float, on_change: Callable[[], None]) -> None:
        self.address, self.stub = dialled.address, dialled.stub
        self._channel, self._timeout_s, self._on_change = dialled.channel, timeout_s, on_change
        self._uplinks: dict[str, Uplink] = {}
        # The digests that the server does not have.
        self.refused: set[str] = set()
        self.failure: SplitwireError | None = None
        self._closing: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.answers = self.successes = self._failures_in_a_row = 0
        self._verdicts = Changes()
        self._unanswered: dict[object, float] = {}
        self._heard_at = self._slowest_s = 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether answers have been missing for far longer than they have lately taken."""
        if not self._unanswered:
            return False
        waiting_since = max(self._heard_at, next(iter(self._unanswered.values())))
        return time.monotonic() - waiting_since > max(_MIN_STALL_S, 3 * self._slowest_s)

    def open(self, name: str, digest: str) -> Uplink:
        if self.failure:
            raise ServerUnavailableError(str(self.failure))
        if digest not in self._uplinks:
            hello, on_end = pb.Hello(digest=digest, model_name=name), functools.partial(self._ended, digest)
            self._uplinks[digest] = Uplink(self.stub, self.address, hello, self._timeout_s, on_end)
        return self._uplinks[digest]

    async def send(self, name: str, digest: str, frame: pb.Frame, chained: Chained | None = None) -> Reply:
        uplink, mark = self.open(name, digest), object()
        sent_at = self._unanswered[mark] = time.monotonic()
        try:
            reply = await uplink.send(frame, chained)
        finally:
            del self._unanswered[mark]
        self._heard_at = time.monotonic()
        self._slowest_s = max(self._heard_at - sent_at, 0.8 * self._slowest_s)
        self.answers += 1
        if frame.HasField("probe"):
            return reply  # It says nothing of the server's nets.
        if reply.result.error.code == pb.FrameError.CODE_EXPIRED:
            raise error_from_wire(reply.result.error)
        if not _is_servers_fault(reply):
            self.successes, self._failures_in_a_row = self.successes + 1, 0
            self._verdicts.notify()
        elif (failures := self._failures_in_a_row + 1) < _MAX_FAILURES:
            self._failures_in_a_row = failures
        else:
            self._fail(
                ServerError(f"the server at {self.address} fails every frame: {reply.result.error.message}")
            )
        return reply

    async def confirm(self, reply: Reply) -> None:
        """Raises ServerError if the frame failed because the server is broken, as the next frames show."""
        if _is_servers_fault(reply):
            before = self.successes
            await self._verdicts.until(lambda: self.failure or self.successes > before, _VERDICT_S)
            if self.failure:
                raise ServerError(str(self.failure))

    async def guarded(self, calls: Awaitable[T]) -> T:
        """For other calls on the stub, which gRPC would cancel like a task when the channel closes."""
        task = asyncio.ensure_future(calls)
        try:
            await asyncio.wait([task, self._closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if self._closing.done():
            await asyncio.gather(task, return_exceptions=True)
            raise ServerUnavailableError(str(self.failure))
        return task.result()

    async def report(self, health: pb.Health) -> None:
        if uplink := next(reversed(self._uplinks.values()), None):
            uplink.report(health)
            return
        # No model runs, which is when the summary matters most.
        with contextlib.suppress(SplitwireError):
            await self.guarded(short_call(self.stub, self.address, _REPORT_S, pb.InferRequest(health=health)))

    async def close_stream(self, digest: str) -> None:
        if uplink := self._uplinks.pop(digest, None):
            await uplink.close()

    @property
    def digests(self) -> set[str]:
        return set(self._uplinks)

    async def close(self) -> None:
        """Frames that wait for an answer get a ServerError."""
        self._fail(ServerUnavailableError("the connection was closed"))
        self._closing.set_result(None)
        await asyncio.gather(*map(self.close_stream, self.digests))
        await self._channel.close()

    def _ended(self, digest: str, error: SplitwireError) -> None:
        self._uplinks.pop(digest, None)
        if isinstance(error, BundleMismatchError):
            self.refused.add(digest)
            self._on_change()
        else:
            self._fail(error)

    def _fail(self, error: SplitwireError) -> None:
        self.failure = self.failure or error
        self._verdicts.notify()
        self._on_change()


def _is_servers_fault(reply: Reply) -> bool:
    return reply.result.error.code == pb.FrameError.CODE_INFERENCE_FAILED
