"""The event loop that gRPC runs on."""

import asyncio
import sys


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where there is one: a frame wakes the loop a dozen times, each time with cold caches."""
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
