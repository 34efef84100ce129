"""MQTT topics in which any name stays text."""

import unicodedata
from urllib.parse import quote

from splitwire_edge.daemon.sinks.destination import SinkError


def level(name: str) -> str:
    """One topic level, percent-encoded only where it has to be. `urllib.parse.unquote` undoes it."""
    return "".join(
        quote(char, safe="", errors="surrogatepass") if char in "/+#%$" or _is_forbidden(char) else char
        for char in name
    )


def prefix(topic: str | None, device: str) -> str:
    if topic is None:
        return f"splitwire/{level(device)}"
    if not topic.strip("/") or any(char in "+#" or _is_forbidden(char) for char in topic):
        raise SinkError(
            f"topic {topic!r} cannot be published to. Use a prefix without +, # and control characters, "
            "such as 'site/gate'."
        )
    return topic.rstrip("/")


def _is_forbidden(char: str) -> bool:
    """Brokers hang up on control characters, surrogates and Unicode's non-characters."""
    code = ord(char)
    return unicodedata.category(char) in ("Cc", "Cs") or 0xFDD0 <= code <= 0xFDEF or code & 0xFFFE == 0xFFFE
