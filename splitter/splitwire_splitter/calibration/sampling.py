"""Even samples, for when there are more frames than time or memory."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def evenly(items: Sequence[T], limit: int) -> list[T]:
    count = min(limit, len(items))
    return [items[index * len(items) // count] for index in range(count)]
