"""A stage of the pipeline: one thread that does blocking work for an event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitwire_common.runtimes.base import Runtime
from splitwire_common.tensors import Array, Tensors

T = TypeVar("T")


class Stage:
    """Works in the order of arrival. Each stage has its own thread, so successive frames overlap."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._executor = ThreadPoolExecutor(1, f"splitwire-{name}")

    async def run(self, work: Callable[[], T], timings_ms: dict[str, float] | None = None) -> T:
        """Records the work's duration, without its wait for the thread, under the stage's name."""

        def timed() -> T:
            start = time.perf_counter()
            result = work()
            if timings_ms is not None:
                timings_ms[self.name] = (time.perf_counter() - start) * 1000
            return result

        return await asyncio.get_running_loop().run_in_executor(self._executor, timed)

    def close(self) -> None:
        """Lets the thread end once its queued work is done."""
        self._executor.shutdown(wait=False)


class RuntimeStage(Stage):
    """The stage that owns a runtime: its thread opens, runs and closes it."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._runtime: Runtime | None = None

    async def open(self, open_runtime: Callable[[], Runtime]) -> None:
        def open_and_warm_up() -> None:
            self._runtime = open_runtime()
            self._runtime.warm_up()

        await self.run(open_and_warm_up)

    async def infer(self, inputs: Tensors, timings_ms: dict[str, float]) -> dict[str, Array]:
        runtime = self._runtime
        assert runtime is not None, "the stage is opened before it gets frames"
        return await self.run(lambda: runtime.run(inputs), timings_ms)

    def close(self) -> None:
        self._executor.submit(lambda: self._runtime.close() if self._runtime else None)
        super().close()
