"""What the server remembers of its streams' prediction chains."""

import asyncio
import collections
from collections.abc import Sequence

from splitwire_common.codecs import Codec
from splitwire_common.codecs.bitstream import History
from splitwire_common.limits import MIB

# Both for one gRPC stream. docs/limits.md states them for users.
MAX_CHAINS = 64
MAX_HISTORY_BYTES = 64 * MIB


class HistoryBudget:
    """For all streams together. Beyond it, the stream that has been quiet the longest loses its chains."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._used_bytes = max_bytes, 0
        self._users: collections.OrderedDict[Histories, int] = collections.OrderedDict()

    def use(self, histories: "Histories", size_bytes: int) -> None:
        self._used_bytes += size_bytes - self._users.pop(histories, 0)
        if size_bytes:
            self._users[histories] = size_bytes
            while self._used_bytes > self._max_bytes and len(self._users) > 1:
                next(iter(self._users)).clear()


class Histories:
    """Those of one stream. Beyond `limit` chains, the one that was used least recently is forgotten."""

    def __init__(self, codecs: Sequence[Codec], history_bytes: int, budget: HistoryBudget) -> None:
        self._codecs, self._history_bytes, self._budget = codecs, history_bytes, budget
        self.limit = min(MAX_CHAINS, MAX_HISTORY_BYTES // history_bytes) if history_bytes else 0
        self._kept: collections.OrderedDict[tuple[int, int], History] = collections.OrderedDict()
        # It serves its waiters in order, which is what keeps a chain's frames in theirs.
        self.turn = asyncio.Lock()

    def of(self, route: int, chain: int) -> History | None:
        """An empty history for a chain that is new or forgotten. None if the frame needs none."""
        if not chain:
            return None
        history = self._kept.pop((route, chain), None)
        if history is None:
            history = self._codecs[route].new_history()
        if history is not None:
            self._kept[route, chain] = history
            if len(self._kept) > self.limit:
                self._kept.popitem(last=False)
            self._budget.use(self, len(self._kept) * self._history_bytes)
        return history

    def clear(self) -> None:
        self._kept.clear()
        self._budget.use(self, 0)
