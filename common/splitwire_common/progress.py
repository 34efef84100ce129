"""How long work reports its progress. Libraries call; only the command line draws."""

from collections.abc import Callable
from typing import TypeAlias

# What is being done, how many of its units are finished, and how many there are.
Progress: TypeAlias = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    pass
