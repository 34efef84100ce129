"""A node's attributes, which MXNet stores as the text that Python printed for them."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

_T = TypeVar("_T")
# Python 2 wrote an L after long integers.
_INTEGER = re.compile(r"([-+]?[0-9]{1,19})L?")
_MAX_INTEGER = 2**31
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class InvalidNodeError(Exception):
    """A node that MXNet could not run either. The message continues a sentence about the node."""


class Attributes:
    """Getters raise InvalidNodeError for a malformed value, and for a missing one that has no default."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts

    def has(self, key: str) -> bool:
        return self.texts.get(key, "None").strip() != "None"

    def text(self, key: str, default: str | None = None) -> str:
        return self.texts[key].strip() if self.has(key) else _required(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        if (found := _FLAGS.get(self.text(key, str(default)).lower())) is None:
            raise self.invalid(key, "True or False")
        return found

    def integer(self, key: str, default: int | None = None) -> int:
        return self._integer(key, self.text(key)) if self.has(key) else _required(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._number(key, self.text(key)) if self.has(key) else _required(key, default)

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """An empty tuple counts as missing, as it does for MXNet."""
        return tuple(self._integer(key, part) for part in self._parts(key)) or _required(key, default)

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(self._number(key, part) for part in self._parts(key)) or default

    def bounds(self, key: str) -> tuple[int | None, ...]:
        return tuple(None if part == "None" else self._integer(key, part) for part in self._parts(key))

    def sizes(self, key: str, count: int, default: int | None = None, *, least: int = 0) -> tuple[int, ...]:
        """One integer for each of `count` axes."""
        found = self.integers(key, None if default is None else (default,) * count)
        if len(found) != count or any(size < least for size in found):
            raise self.invalid(key, f"{count} integers of at least {least}")
        return found

    def invalid(self, key: str, expected: str) -> InvalidNodeError:
        return InvalidNodeError(f"has {key}={self.texts.get(key)!s:.80}; expected {expected}")

    def _parts(self, key: str) -> list[str]:
        return [part.strip() for part in self.text(key, "").strip("()[]").split(",") if part.strip()]

    def _integer(self, key: str, text: str) -> int:
        if not (match := _INTEGER.fullmatch(text)) or abs(int(match[1])) > _MAX_INTEGER:
            raise self.invalid(key, "whole numbers of up to 32 bits")
        return int(match[1])

    def _number(self, key: str, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise self.invalid(key, "numbers")
        return number


def _required(key: str, default: _T | None) -> _T:
    if default is None:
        raise InvalidNodeError(f"lacks the attribute {key!r}")
    return default
