"""Asks for the server's health throughout a run, as an orchestrator's probe would."""

import asyncio
import time

import grpc

from splitwire._bench.tally import Tally

_PERIOD_S = 0.2
# The base install lacks the health service's stubs, and needs only these two messages of it.
_WHOLE_SERVER, _SERVING = b"", b"\x08\x01"


async def watch_health(channel: grpc.aio.Channel, timeout_s: float, tally: Tally) -> None:
    """Until it is cancelled."""
    check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
        "/grpc.health.v1.Health/Check"
    )
    while True:
        asked_at = time.perf_counter()
        try:
            if await check(_WHOLE_SERVER, timeout=timeout_s) != _SERVING:
                tally.unhealthy += 1
        except grpc.aio.AioRpcError:
            tally.unhealthy += 1
        finally:
            # Even if the run ends first: a check that hangs must not go unnoticed.
            tally.health_s.append(time.perf_counter() - asked_at)
        await asyncio.sleep(_PERIOD_S)
