"""The token file's text: a line for each token, with its device, its hash and when it was added."""

import codecs
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from splitwire_common.errors import UsageError

FORMAT = 1
HEADER = f"# splitwire tokens, format {FORMAT}"
DEVICE = r"[A-Za-z0-9][A-Za-z0-9._:@/-]{0,127}"

_VERSION = re.compile(r"#\s*splitwire tokens, format ([0-9]{1,9})\b")
# The time may hold no second hash: two lines that were joined must not pass for one.
_ENTRY = re.compile(rf"({DEVICE})\s+(?i:sha256):([0-9A-Fa-f]{{64}})(?:\s+([0-9][0-9TZ:+. -]{{0,34}}))?")


@dataclass(frozen=True)
class Entry:
    # From 1.
    line: int
    device: str
    sha256: str
    added: str


@dataclass(frozen=True)
class TokenText:
    lines: list[str]
    entries: list[Entry]
    bad_lines: list[int]

    def describe_bad_lines(self, path: Path) -> str:
        """By number only, since someone may have pasted a token in."""
        first, *others = self.bad_lines
        more = f" (and {len(others)} more)" if others else ""
        return f"line {first} of {path}{more} is not `DEVICE sha256:HASH`, as `splitwire token add` writes it"


def hash_of(token: str) -> str:
    """A token has 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def read_content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        remedy = "; `splitwire token add` makes one" if isinstance(error, FileNotFoundError) else ""
        raise UsageError(f"cannot read the token file {path}: {error.strerror}{remedy}") from error


def parse(content: bytes, path: Path) -> TokenText:
    """Each line stands alone, even in its encoding, so a bad one cannot hold up another's revocation."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").splitlines()
    entries, bad_lines = [], []
    for number, line in enumerate(lines, 1):
        if (version := _VERSION.match(line.strip())) and int(version[1]) > FORMAT:
            raise UsageError(f"the token file {path} has format {version[1]}; upgrade splitwire to read it")
        text = line.partition("#")[0].strip()
        if entry := _ENTRY.fullmatch(text):
            entries.append(Entry(number, entry[1], entry[2].lower(), entry[3] or ""))
        elif text:
            bad_lines.append(number)
    return TokenText(lines, entries, bad_lines)
