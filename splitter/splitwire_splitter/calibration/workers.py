"""Works on several frames at once. For small nets that is much faster than several threads on one frame."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from threadpoolctl import threadpool_limits

from splitwire_common.progress import Progress
from splitwire_common.threads import LargeStackExecutor, usable_cores

T = TypeVar("T")

# Each holds the activations of a whole backward pass.
_MOST_WORKERS = 4


class Workers:
    def __init__(self, progress: Progress) -> None:
        self.progress, self._count = progress, min(usable_cores(), _MOST_WORKERS)
        self._pool = LargeStackExecutor(self._count, "splitwire-calibration")

    def each(self, task: str, work: Callable[[int], T], items: Sequence[object]) -> Iterator[T]:
        """The results for the indices of `items`, in order. Few are kept waiting, since they may be large."""
        started: collections.deque[Future[T]] = collections.deque()
        with threadpool_limits(1, "blas"):
            for done in range(len(items)):
                self.progress(task, done, len(items))
                for index in range(done + len(started), min(done + 2 * self._count, len(items))):
                    started.append(self._pool.submit(work, index))
                yield started.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
