"""What the server remembers of one gRPC stream's prediction chains."""

import collections
from collections.abc import Sequence

from splitwire_common.codecs import Codec
from splitwire_common.codecs.bitstream import History
from splitwire_common.limits import MIB

# Both for one gRPC stream. docs/limits.md states them for users.
MAX_CHAINS = 64
MAX_HISTORY_BYTES = 64 * MIB


class Histories:
    """Beyond `limit` chains, the one that was used least recently is forgotten."""

    def __init__(self, codecs: Sequence[Codec], history_bytes: int) -> None:
        self._codecs = codecs
        self.limit = min(MAX_CHAINS, MAX_HISTORY_BYTES // history_bytes) if history_bytes else 0
        self._kept: collections.OrderedDict[tuple[int, int], History] = collections.OrderedDict()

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
        return history
