"""Serve the bottom nets of bundles over gRPC. Prints its address when it is ready."""

import argparse
import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from splitwire._cli.arguments import CLOUD_RUNTIMES, positive_integer
from splitwire_common.event_loop import new_event_loop
from splitwire_common.limits import DEFAULT_MAX_MESSAGE_BYTES
from splitwire_common.wire.settings import DEFAULT_ADDRESS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE")
    parser.add_argument(
        "--listen",
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help="port 0 takes a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow listening beyond loopback, with no authentication or TLS",
    )
    parser.add_argument("--runtime", choices=CLOUD_RUNTIMES, default="auto", help="auto prefers mxnet")
    parser.add_argument("--device", default="cpu", metavar="cpu|gpu:N", help="(default: %(default)s)")
    parser.add_argument(
        "--threads", type=positive_integer, metavar="N", help="compute threads for each bottom net"
    )
    parser.add_argument(
        "--max-message-bytes",
        type=positive_integer,
        default=DEFAULT_MAX_MESSAGE_BYTES,
        metavar="N",
        help="the largest frame accepted (default: %(default)s)",
    )
    # For a parent that may be killed before it can stop its server.
    parser.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    loop = new_event_loop()
    serving = loop.create_task(_serve(args))
    try:
        loop.run_until_complete(serving)
    finally:
        serving.cancel()
        loop.run_until_complete(asyncio.wait([serving]))
        loop.close()
    return 0


async def _serve(args: argparse.Namespace) -> None:
    from splitwire_cloud.server import ServerConfig, serving
    from splitwire_common.runtimes.base import RuntimeOptions

    config = ServerConfig(
        listen=args.listen,
        insecure=args.insecure,
        runtime=args.runtime,
        runtime_options=RuntimeOptions(args.device, args.threads),
        max_message_bytes=args.max_message_bytes,
    )
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopping.set)

    async with serving(args.bundles, config) as address:
        for number in (signal.SIGINT, signal.SIGTERM):
            if sys.platform == "win32":
                signal.signal(number, stop)
            else:
                # Unlike signal.signal, this wakes the loop whichever thread the signal reaches.
                loop.add_signal_handler(number, stop)
        if args.until_stdin_closes:
            threading.Thread(target=_after_stdin_closes, args=(stop,), daemon=True).start()
        print(address)
        await stopping.wait()


def _after_stdin_closes(stop: Callable[[], None]) -> None:
    # Not sys.stdin: a thread that holds its lock makes Python abort at exit.
    while os.read(0, 1024):
        pass
    stop()
