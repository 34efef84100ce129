"""Sends the spool's frames, the oldest first, in the room that live frames leave."""

import asyncio

from google.protobuf.message import DecodeError

from splitwire_common.detections import Detections
from splitwire_common.errors import FrameError
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.wire import inference_pb2 as pb
from splitwire_edge.daemon.parts import Parts
from splitwire_edge.daemon.results import FrameResult
from splitwire_edge.daemon.router import read_reply
from splitwire_edge.daemon.session import Session
from splitwire_edge.daemon.spool_file import SpooledFrame
from splitwire_edge.daemon.waiting import Turn
from splitwire_edge.daemon.window import Ticket
from splitwire_edge.routing.steering import UNREACHED

# Frames that are answered, but not yet safe with the sinks, count too.
_MAX_UNDER_WAY = 64
# While all that is left is under way.
_IDLE_S = 0.1
# After an outage. On a slow link, one key frame from the spool would hold up live results for seconds.
_LIVE_HEAD_START_S = 0.5


class Replay:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._room = asyncio.Semaphore(_MAX_UNDER_WAY)

    def sendable_digests(self) -> list[str]:
        digests = dict.fromkeys(group.digest for group in self._parts.spool.counts)
        return [digest for digest in digests if not self._parts.link.refuses(digest)]

    async def run(self) -> None:
        parts, link, turn = self._parts, self._parts.link, None
        while True:
            was_down = not link.session
            await parts.changes.until(lambda: link.session and self.sendable_digests())
            if was_down:
                await asyncio.sleep(_LIVE_HEAD_START_S)
            await self._room.acquire()
            ticket = await link.window.admit(is_replay=True)
            session = link.session
            if session and (frame := await self._oldest()):
                turn = Turn(turn)
                parts.frames.start(self._replay(frame, session, ticket, turn))
            else:
                link.window.release(ticket)
                self._room.release()
                await asyncio.sleep(_IDLE_S)

    async def _oldest(self) -> SpooledFrame | None:
        for digest in self.sendable_digests():
            if frame := await self._parts.spool.take(digest):
                return frame
        return None

    async def _replay(self, frame: SpooledFrame, session: Session, ticket: Ticket, turn: Turn) -> None:
        parts = self._parts
        try:
            with turn.ending():
                outcome = await self._outcome(frame, session, ticket)
                if outcome is None:
                    await parts.spool.put_back(frame)
                    return
                await turn.wait()
                result = FrameResult(frame.info, outcome, *frame.model[:2], is_replayed=True)
                reported = parts.reporter.report(result, None, durable=True)
            await reported
            parts.spool.remove(frame)
        finally:
            self._room.release()

    async def _outcome(
        self, frame: SpooledFrame, session: Session, ticket: Ticket
    ) -> Detections | str | None:
        window, timings_ms = self._parts.link.window, dict(frame.timings_ms)
        try:
            reply = await session.send(*frame.model[:2], pb.Frame.FromString(frame.message))
            window.finish(ticket)
            await session.confirm(reply)
            found = read_reply(reply, timings_ms)
        except UNREACHED:
            return None
        except FrameError as error:
            return str(error)
        except DecodeError:
            return "the frame was damaged in the spool"
        finally:
            window.release(ticket)
        return in_source_pixels(
            found,
            frame.placement,
            class_names=frame.model.labels,
            route=frame.route,
            level=frame.level or None,
            timings_ms=timings_ms | {"total": sum(timings_ms.values())},
        )
