"""The few cuts that are worth a trial fit."""

import itertools
from collections.abc import Callable, Sequence

from splitwire_splitter.graph.cuts import Cut

_MOST_CANDIDATES = 4


def candidate_cuts(allowed: Sequence[Cut], is_fittable: Callable[[Cut], bool]) -> list[Cut]:
    """Depth and few values both save bytes, so these are cuts that no other beats in both.

    They come in twins, before an activation and after it, and only a trial tells which is cheaper.
    """
    front: list[list[Cut]] = []
    ordered = sorted(allowed, key=lambda cut: (*_rank(cut), -cut.top_nodes.bit_count()))
    for (_, value_count, _), equals in itertools.groupby(ordered, _rank):
        if (not front or value_count < front[-1][0].value_count) and (
            twins := [*filter(is_fittable, equals)]
        ):
            front.append(twins)
    # Each further crossing tensor repeats much of the first, so the deepest cut seldom wins.
    fewest_tensors = min((len(twins[0].crossing) for twins in front), default=0)
    plain = [twins for twins in front if len(twins[0].crossing) == fewest_tensors]
    picks = [
        *(twins[end] for twins in plain[:1] for end in (0, -1)),
        *(twins[0] for twins in (*front[-1:], *front[:1], *plain[1:])),
    ]
    return list(dict.fromkeys(picks))[:_MOST_CANDIDATES]


def _rank(cut: Cut) -> tuple[int, int, int]:
    return -cut.edge_macs, cut.value_count, len(cut.crossing)
