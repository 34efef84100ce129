"""Takes a frame through the top net, and on to the server, the local bottom net or the spool."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass

from splitwire_common.detections import Detections
from splitwire_common.errors import (
    BundleMismatchError,
    FrameError,
    FrameTimeoutError,
    ImageError,
    ServerError,
)
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.stage import Stage
from splitwire_common.tensors import Array, Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_edge.chains import Chain
from splitwire_edge.daemon import local
from splitwire_edge.daemon.config import Config
from splitwire_edge.daemon.link import Link
from splitwire_edge.daemon.models import LoadedModel
from splitwire_edge.daemon.results import FrameInfo, FrameResult
from splitwire_edge.daemon.spool import Spool
from splitwire_edge.daemon.spool_file import LIVE, SpooledFrame
from splitwire_edge.daemon.window import Ticket
from splitwire_edge.replies import detections_in
from splitwire_edge.top_half import PreparedFrame
from splitwire_edge.uplink import Reply

# After these, the frame is as good as it was, and only the way to the server is not.
OUTAGES = (ServerError, FrameTimeoutError)


class Unanswered(enum.Enum):
    SPOOLED = enum.auto()
    NO_ROOM = enum.auto()
    # The server no longer has the version that encoded it.
    REFUSED = enum.auto()


@dataclass(frozen=True)
class Job:
    info: FrameInfo
    origin: str
    rgb: Callable[[], Array]
    min_score: float | None
    chain: Chain
    preparing: Stage


class Router:
    def __init__(self, config: Config, link: Link, spool: Spool) -> None:
        self._level, self._link, self._spool = config.level, link, spool
        self._in_top_net: dict[Ticket, float] = {}

    @property
    def busy_s(self) -> float:
        """For how long the oldest frame has been in a top net. A hung GPU shows nowhere else."""
        return time.monotonic() - min(self._in_top_net.values(), default=time.monotonic())

    def can_serve(self, model: LoadedModel | None, origin: str) -> bool:
        if model is None or self._link.state == "connecting":
            return False
        if model.local:
            return True
        if self._link.session:
            return not self._link.refuses(model.info.digest)
        return origin == LIVE or self._spool.has_room_for_files

    async def route(self, job: Job, model: LoadedModel, ticket: Ticket) -> FrameResult | Unanswered:
        try:
            outcome = await self._outcome(job, model, ticket)
            self._link.window.finish(ticket)
        except ImageError as error:
            return FrameResult(job.info, str(error))
        except FrameError as error:
            return FrameResult(job.info, str(error), *model.info[:2])
        finally:
            self._link.window.release(ticket)
        return outcome if isinstance(outcome, Unanswered) else FrameResult(job.info, outcome, *model.info[:2])

    async def _outcome(self, job: Job, model: LoadedModel, ticket: Ticket) -> Detections | Unanswered:
        top = model.top
        frame, outputs = await self._run_top(job, model, ticket)
        message = top.message(frame, pb.Frame(min_score=job.min_score))
        chained = top.chained(frame, outputs, job.chain) if top.route.fit else None
        if not chained:
            message.parts.extend(await top.encode(frame, outputs, None))
        if (session := self._link.session) and not self._link.refuses(model.info.digest):
            try:
                reply = await session.send(*model.info[:2], message, chained)
                self._link.window.finish(ticket)
                await session.confirm(reply)
            except (*OUTAGES, BundleMismatchError):
                pass
            else:
                return _placed(read_reply(reply, frame.timings_ms), frame, model, top.route.name)
        if chained:
            message.parts.extend(await top.encode(frame, outputs, None))
        if model.local:
            return _placed(await model.local.detect(frame, message), frame, model, local.ROUTE)
        if self._link.refuses(model.info.digest):
            return Unanswered.REFUSED
        spooled = SpooledFrame(
            info=job.info,
            origin=job.origin,
            model=model.info,
            route=top.route.name,
            level=frame.level,
            placement=frame.placement,
            timings_ms=frame.timings_ms,
            message=message.SerializeToString(),
        )
        return Unanswered.SPOOLED if await self._spool.add(spooled) else Unanswered.NO_ROOM

    async def _run_top(self, job: Job, model: LoadedModel, ticket: Ticket) -> tuple[PreparedFrame, Tensors]:
        self._in_top_net[ticket] = time.monotonic()
        try:
            frame = await job.preparing.run(lambda: model.top.prepare(job.rgb(), "rgb", self._level))
            return frame, await model.top.run(frame)
        finally:
            del self._in_top_net[ticket]


def read_reply(reply: Reply, timings_ms: dict[str, float]) -> Detections:
    """A reply that makes no sense fails its frame, which would only get the same one again."""
    try:
        return detections_in(reply, timings_ms)
    except ServerError as error:
        raise FrameError(str(error)) from error


def _placed(found: Detections, frame: PreparedFrame, model: LoadedModel, route: str) -> Detections:
    return in_source_pixels(
        found,
        frame.placement,
        class_names=model.info.labels,
        route=route,
        level=frame.level or None,
        timings_ms=frame.timings_with_total_ms(),
    )
