"""The few cuts that are worth a trial fit."""

from collections.abc import Callable, Sequence

from splitwire_splitter.graph.cuts import Cut

_MOST_CANDIDATES = 3


def candidate_cuts(allowed: Sequence[Cut], is_fittable: Callable[[Cut], bool]) -> list[Cut]:
    """Depth and few values both save bytes, so these are cuts that no other beats in both.

    Of twins, before an activation and after it, the later is nearly always cheaper.
    """
    front: list[Cut] = []
    for cut in (ordered := sorted(allowed, key=_rank)):
        if (not front or cut.value_count < front[-1].value_count) and is_fittable(cut):
            front.append(cut)
    # Each further crossing tensor repeats much of the first, so the deepest cut seldom wins.
    fewest_tensors = min((len(cut.crossing) for cut in front), default=0)
    plain = [cut for cut in front if len(cut.crossing) == fewest_tensors]
    twins = [cut for best in plain[:1] for cut in ordered if _rank(cut)[:-1] == _rank(best)[:-1]]
    picks = [*plain[:1], *front[-1:], *plain[1:2], *front[:1], *filter(is_fittable, twins[-1:])]
    return list(dict.fromkeys(picks))[:_MOST_CANDIDATES]


def _rank(cut: Cut) -> tuple[int, ...]:
    return -cut.edge_macs, cut.value_count, len(cut.crossing), -cut.top_nodes.bit_count()
