"""Admits frames, forms batches across streams, and hands them to idle workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from splitwire_cloud.config import ServerConfig
from splitwire_cloud.fair_queue import FairQueue, Job, Net
from splitwire_cloud.metrics import Metrics
from splitwire_cloud.workers.calls import Outcome, Run, Task, portable
from splitwire_cloud.workers.handles import Worker, WorkerLostError
from splitwire_cloud.workers.pool import WorkerPool
from splitwire_common.errors import FrameTimeoutError, InferenceError, OverloadedError, SplitwireError
from splitwire_common.limits import MIB

logger = logging.getLogger(__name__)

MAX_QUEUE_FRAMES = 4096
MAX_QUEUE_BYTES = 256 * MIB
# All frames of a batch wait for its last, so a batch takes at most this share of the queue's delay.
_BATCH_SHARE = 0.25


class Scheduler:
    def __init__(
        self, config: ServerConfig, metrics: Metrics, on_workers_changed: Callable[[], None]
    ) -> None:
        def on_change() -> None:
            self._dispatch()
            on_workers_changed()

        self._config, self._metrics = config, metrics
        self.queue, self.pool = FairQueue(), WorkerPool(config, metrics, on_change)
        self._busy: dict[Worker, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def wait_estimate_s(self) -> float:
        return self.queue.work_s / max(1, len(self.pool.ready))

    @property
    def is_idle(self) -> bool:
        return not self.queue.frames and not self._busy

    async def run(self, net: Net, device: str, task: Task, expires_at: float) -> Outcome:
        """Raises OverloadedError at once, FrameTimeoutError for a frame that expires, or InferenceError."""
        while self._is_full(task):
            if not (displaced := self.queue.make_room_for(device)):
                raise self._overloaded()
            _fail(displaced, self._overloaded())
        job = Job(net, device, task, time.monotonic(), expires_at, asyncio.get_running_loop().create_future())
        self.queue.add(job)
        self._dispatch()
        return await job.outcome

    def sweep(self) -> None:
        """Ends the frames that have expired while no worker came for them."""
        self.queue.remove(_is_over)

    def forget(self, digest: str, error: SplitwireError) -> None:
        for job in self.queue.remove(lambda job: job.net.digest == digest):
            _fail(job, error)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for job in self.queue.remove(lambda job: True):
            job.outcome.cancel()
        for running in self._busy.values():
            running.cancel()
        await self.pool.close()

    def _is_full(self, task: Task) -> bool:
        queue = self.queue
        if queue.frames and queue.size_bytes + task.size_bytes > MAX_QUEUE_BYTES:
            return True
        # However slow the net, one stream's window always fits.
        is_long = queue.frames >= self._config.window and self.wait_estimate_s >= self._config.max_queue_s
        return is_long or queue.frames >= MAX_QUEUE_FRAMES

    def _overloaded(self) -> OverloadedError:
        wait_s = max(self.wait_estimate_s, 0.05)
        return OverloadedError(f"the server is overloaded; try again in {wait_s:.2f} s", wait_s)

    def _dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        idle = [worker for worker in self.pool.ready if worker not in self._busy]
        while idle and (first := self.queue.next):
            most, waiting = self._largest_batch(first.net), self.queue.count(first.net)
            wait_s = first.queued_at + self._config.batch_wait_s - time.monotonic()
            if waiting < most and wait_s > 0 and not first.is_suspect:
                self._timer = asyncio.get_running_loop().call_later(max(wait_s, 0.001), self._dispatch)
                return
            if not self._config.batch_wait_s:
                # Idle workers are faster than a batch.
                most = min(most, math.ceil(waiting / len(idle)))
            if batch := [job for job in self.queue.take(most) if not _is_over(job)]:
                worker = idle.pop()
                self._busy[worker] = asyncio.create_task(self._run_batch(worker, batch))

    def _largest_batch(self, net: Net) -> int:
        in_time = int(_BATCH_SHARE * self._config.max_queue_s / net.frame_s)
        return max(1, min(self._config.max_batch, in_time)) if net.is_batchable else 1

    async def _run_batch(self, worker: Worker, batch: list[Job]) -> None:
        net, start = batch[0].net, time.monotonic()
        timeout_s = self._config.worker_timeout_s + 10 * net.frame_s * len(batch)
        try:
            outcomes = await worker.call(Run(net.digest, net.cut, [job.task for job in batch]), timeout_s)
        except WorkerLostError as error:
            self.pool.ready.pop(worker, None)
            self._try_again(batch, error)
        except Exception as error:
            if not isinstance(error, SplitwireError):
                logger.exception("%s: a batch failed", net.model)
            for job in batch:
                _fail(job, InferenceError(str(portable(error))))
        else:
            took_s = time.monotonic() - start
            # One slow batch, as the first of its size is, must not empty the queue.
            net.frame_s += 0.2 * (min(took_s / len(batch), 4 * net.frame_s) - net.frame_s)
            self._metrics.batch(net.model, len(batch), took_s)
            for job, outcome in zip(batch, outcomes, strict=True):
                if not job.outcome.done():
                    job.outcome.set_result(outcome)
        finally:
            del self._busy[worker]
        self._dispatch()

    def _try_again(self, batch: list[Job], error: WorkerLostError) -> None:
        """Each frame gets a second try alone, which tells the one at fault from those beside it."""
        for job in reversed(batch):
            if job.is_suspect:
                _fail(job, InferenceError(f"two workers were lost over this frame: {error}"))
            else:
                job.is_suspect = True
                self.queue.add(job)


def _is_over(job: Job) -> bool:
    if time.monotonic() >= job.expires_at:
        _fail(job, FrameTimeoutError("the frame's time ran out in the server's queue"))
    return job.outcome.done()


def _fail(job: Job, error: SplitwireError) -> None:
    if not job.outcome.done():
        job.outcome.set_exception(error)
