"""Reads the config file. An error lists every problem with its key and remedy, and shows no secret."""

import re
import sys
from pathlib import Path
from typing import Any

from splitwire_common.errors import UsageError
from splitwire_common.files import read_text
from splitwire_edge.daemon.config import Config
from splitwire_edge.daemon.config_tables import TableReader

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"
# What word processors and web pages leave in copied text.
_ODD_SPACES = "\u00a0\u2007\u200b\u202f\u3000\ufeff"


class ConfigError(UsageError):
    """The daemon's config file cannot be read, or has values that cannot work."""


def load_config(path: Path) -> Config:
    table = _parse(path)
    if isinstance(table, str):
        # Raised out here, so that no exception that holds the file's text becomes its context.
        raise ConfigError(f"{path}: {table}")
    reader = TableReader(path.absolute().parent)
    config = reader.read(table)
    if config is not None:
        return config
    if len(reader.problems) == 1:
        raise ConfigError(f"{path}: {reader.problems[0]}")
    raise ConfigError("\n  ".join([f"{path} has {len(reader.problems)} problems:", *reader.problems]))


def _parse(path: Path) -> dict[str, Any] | str:
    """The file's content, or what is wrong with it."""
    try:
        text = read_text(path)
    except OSError as error:
        return f"cannot read it: {error.strerror}; --config names a TOML file that this user may read"
    except ValueError as error:
        return str(error)
    try:
        # Editors of DOS descent end a file with Ctrl-Z.
        return tomllib.loads(text.removesuffix("\x1a"))
    except tomllib.TOMLDecodeError as error:
        return _explain(str(error), text)
    except (ValueError, RecursionError):
        return "it is not valid TOML: a number is too long, or brackets are nested too deeply"


def _explain(message: str, text: str) -> str:
    """Names the line and its key, but never quotes the line, which may hold a password."""
    cause, _, position = message.rpartition(" (at ")
    lines = text.rstrip().split("\n")
    number = int(found[1]) if (found := re.match(r"line (\d+)", position)) else len(lines)
    line = "".join(lines[number - 1 : number])
    key = re.match(r"\s*([a-z_]+)\s*=", line)
    # The parser quotes keys and characters, which in a broken line may be pieces of a secret.
    cause = re.sub(r""" ?(\(['"].*\)|(?<=character )['"].*|(?<=key )['"].*)""", "", cause).strip()
    where = f"line {number} ({key[1]})" if key else f"line {number}"
    return f"{where} is not valid TOML: {cause[:1].lower()}{cause[1:]}; {_remedy(cause, line)}"


def _remedy(cause: str, line: str) -> str:
    if any(quote in line for quote in _CURLY_QUOTES):
        return 'replace the curly quotes with straight ones (")'
    if any(space in line for space in _ODD_SPACES):
        return "the line holds an invisible character, such as a no-break space, so type it anew"
    if "\\" in line:
        return "between double quotes a backslash starts an escape, so use single quotes, or / in a path"
    if table := re.match(r"\s*\[+\s*(cameras|sinks|cameras\.zones)\s*\]", line):
        return f"start each of the {table[1]} with [[{table[1]}]], in double brackets"
    if re.search("overwrite|twice|Duplicate", cause):
        return "give each key once; a further camera or sink starts with a line [[cameras]] or [[sinks]]"
    if line.lstrip().startswith((";", "//")):
        return "start a comment with #"
    return 'write key = "text" with quotes, key = 1.5 without a unit, or key = true in lower case'
