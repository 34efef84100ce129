"""The server's hold on one worker: a child process, or threads of its own."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any, Protocol

from splitwire_cloud.workers.calls import BrokenRuntimeError, Call
from splitwire_cloud.workers.framing import HEADER, LOG, framed
from splitwire_common.errors import InferenceError, SplitwireError

# It gets our import path, so that it finds the same packages and plug-ins.
_LAUNCHER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from splitwire_cloud.workers.child import main; main(int(sys.argv[1]))"
)
_STDERR = 2


class WorkerLostError(InferenceError):
    def __init__(self, message: str, reason: str = "crash") -> None:
        super().__init__(message)
        self.reason = reason


class Worker(Protocol):
    async def call(self, call: Call, timeout_s: float) -> Any:
        """Raises what the call raises, or WorkerLostError."""

    async def wait_until_lost(self) -> WorkerLostError: ...

    async def close(self) -> None: ...


class OwnThreads:
    """Nothing can replace it, so a crash ends the server and a hang is for good."""

    def __init__(self) -> None:
        from splitwire_cloud.workers.engine import Engine

        self._engine = Engine()

    async def call(self, call: Call, timeout_s: float) -> Any:
        return await asyncio.wrap_future(self._engine.submit(call))

    async def wait_until_lost(self) -> WorkerLostError:
        never: asyncio.Future[WorkerLostError] = asyncio.Future()
        return await never

    async def close(self) -> None:
        self._engine.close()


class ChildProcess:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._writer = process, writer
        self._numbers = itertools.count(LOG + 1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._lost: asyncio.Future[WorkerLostError] = asyncio.Future()
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def spawn(cls) -> "ChildProcess":
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            # Not the loop's own way, which forks with gRPC's threads and runs Python in the child.
            process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-c", _LAUNCHER, str(theirs.fileno()), *map(os.fspath, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
            )
            streams = await asyncio.open_unix_connection(sock=ours)
            on_failure.pop_all()
        return cls(process, *streams)

    async def call(self, call: Call, timeout_s: float) -> Any:
        if self._lost.done():
            raise WorkerLostError(str(self._lost.result()))
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        reply = self._replies[number] = loop.create_future()
        timer = loop.call_later(timeout_s, self._lose, f"was silent for {timeout_s:.0f} s", "hang")
        try:
            self._writer.write(framed(number, call))
            return await reply
        finally:
            timer.cancel()
            del self._replies[number]

    async def wait_until_lost(self) -> WorkerLostError:
        return await asyncio.shield(self._lost)

    async def close(self) -> None:
        self._lose("was stopped")
        self._reading.cancel()
        self._writer.close()
        # One that hangs inside a driver cannot even be killed.
        await self._exit_status(5)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._deliver(number, pickle.loads(await reader.readexactly(size)))
        status = await self._exit_status(1)
        self._lose(
            f"died of {_signal_name(-status)}" if status and status < 0 else f"ended with status {status}"
        )

    def _deliver(self, number: int, value: Any) -> None:
        if number == LOG:
            name, level, text = value
            logging.getLogger(name).log(level, "%s", text)
        elif isinstance(value, BrokenRuntimeError):
            self._lose(f"has a broken runtime ({value})")
        elif (reply := self._replies.get(number)) and not reply.done():
            if isinstance(value, SplitwireError):
                reply.set_exception(value)
            else:
                reply.set_result(value)

    def _lose(self, what: str, reason: str = "crash") -> None:
        if self._lost.done():
            return
        self._process.kill()
        self._lost.set_result(WorkerLostError(message := f"worker {self._process.pid} {what}", reason))
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(WorkerLostError(message, reason))

    async def _exit_status(self, timeout_s: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, timeout_s)
        return self._process.returncode


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
