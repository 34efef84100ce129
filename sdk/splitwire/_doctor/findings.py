"""What a check reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# Only "failed" changes the exit status. What is "absent" is not installed; what is "skipped" cannot be tried.
State: TypeAlias = Literal["ok", "absent", "skipped", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    name: str
    state: State
    # Unless the state is "ok": the cause, and the remedy.
    detail: str = ""
    version: str | None = None
    # The rest is for a bundle's nets. `net` is "top net of ROUTE" or "bottom net of cut N".
    net: str | None = None
    device: str | None = None
    median_ms: float | None = None
    # Both are fractions; see `agreement.Errors`.
    rms_error: float | None = None
    largest_error: float | None = None
