"""Takes a frame along its route, or to the spool if neither a server nor the device can answer it."""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from splitwire_common.detections import Detections
from splitwire_common.errors import FrameError, ImageError, ServerError, ServerUnavailableError
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.stage import Stage
from splitwire_common.tensors import Array
from splitwire_common.wire import inference_pb2 as pb
from splitwire_edge.chains import Chain
from splitwire_edge.daemon.config import Config
from splitwire_edge.daemon.link import Link
from splitwire_edge.daemon.models import LoadedModel
from splitwire_edge.daemon.results import FrameInfo, FrameResult
from splitwire_edge.daemon.session import Session
from splitwire_edge.daemon.spool import Spool
from splitwire_edge.daemon.spool_file import LIVE, SpooledFrame
from splitwire_edge.daemon.window import Ticket
from splitwire_edge.prepared import PreparedFrame
from splitwire_edge.replies import detections_in
from splitwire_edge.routing.runner import Outgoing, RouteRunner
from splitwire_edge.routing.steering import UNREACHED
from splitwire_edge.uplink import Reply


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


@dataclass
class _Sender:
    """For one frame."""

    link: Link
    model: LoadedModel
    ticket: Ticket
    outgoing: Outgoing | None = None

    @property
    def is_up(self) -> bool:
        return self.link.session is not None and not self.link.refuses(self.model.info.digest)

    async def send(self, outgoing: Outgoing) -> Reply:
        self.outgoing = outgoing
        session = self._session()
        reply = await session.send(*self.model.info[:2], outgoing.message, outgoing.chained)
        self.link.window.finish(self.ticket)
        await session.confirm(reply)
        return reply

    async def probe(self, message: pb.Frame) -> Reply:
        return await self._session().send(*self.model.info[:2], message)

    def _session(self) -> Session:
        if not self.link.session or not self.is_up:
            raise ServerUnavailableError("no server takes this model's frames")
        return self.link.session


class Router:
    def __init__(self, config: Config, link: Link, spool: Spool) -> None:
        self._level, self._link, self._spool = config.level, link, spool
        self._runners: weakref.WeakSet[RouteRunner] = weakref.WeakSet()

    @property
    def busy_s(self) -> float:
        return max((runner.busy_s for runner in self._runners), default=0.0)

    def can_serve(self, model: LoadedModel | None, origin: str) -> bool:
        if model is None or self._link.state == "connecting":
            return False
        if model.routes.runner.local_option:
            return True
        if self._link.session:
            return not self._link.refuses(model.info.digest)
        return origin == LIVE or self._spool.has_room_for_files

    async def route(self, job: Job, model: LoadedModel, ticket: Ticket) -> FrameResult | Unanswered:
        self._runners.add(model.routes.runner)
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
        frame = await job.preparing.run(lambda: model.routes.prepare(job.rgb(), "rgb", self._level))
        sender = _Sender(self._link, model, ticket)
        try:
            option, reply = await model.routes.serve(
                frame, pb.Frame(min_score=job.min_score), job.chain, sender
            )
        except UNREACHED:
            assert sender.outgoing is not None, "only sending raises these"
            return await self._keep(job, model, frame, sender.outgoing)
        return in_source_pixels(
            read_reply(reply, frame.timings_ms),
            frame.placement,
            class_names=model.info.labels,
            route=option.route,
            level=option.level or None,
            timings_ms=frame.timings_with_total_ms(),
        )

    async def _keep(
        self, job: Job, model: LoadedModel, frame: PreparedFrame, outgoing: Outgoing
    ) -> Unanswered:
        if self._link.refuses(model.info.digest):
            return Unanswered.REFUSED
        message = await outgoing.standing_alone()
        spooled = SpooledFrame(
            info=job.info,
            origin=job.origin,
            model=model.info,
            route=outgoing.option.route,
            level=outgoing.option.level,
            placement=frame.placement,
            timings_ms=frame.timings_ms,
            message=message.SerializeToString(),
        )
        return Unanswered.SPOOLED if await self._spool.add(spooled) else Unanswered.NO_ROOM


def read_reply(reply: Reply, timings_ms: dict[str, float]) -> Detections:
    """A reply that makes no sense fails its frame, which would only get the same one again."""
    try:
        return detections_in(reply, timings_ms)
    except ServerError as error:
        raise FrameError(str(error)) from error
