"""Takes the rivals' curves from an earlier report. They cost most of the time, and no route affects them."""

import json
from collections.abc import Sequence
from pathlib import Path

from splitwire_common.errors import UsageError
from splitwire_common.files import sha256_of
from splitwire_common.manifest import Manifest
from splitwire_splitter.evaluation.frames import Frames
from splitwire_splitter.evaluation.report import Curve, RivalsKey, read_report
from splitwire_splitter.evaluation.truth import Truth

# Raise it when the same rivals would be encoded or judged differently.
_METHOD_VERSION = 1
_CAUSES = {
    "model": "another model",
    "spec": "another spec",
    "frames": "other frames or another --limit",
    "labels": "other --labels",
    "settings": "other --rivals, another --agreement or another version of splitwire",
}


def rivals_key(
    manifest: Manifest, frames: Frames, truth: Truth | None, rivals: Sequence[str], target: float
) -> RivalsKey:
    return RivalsKey(
        model=_digest([graph.model_dump() for graph in manifest.whole.graphs]),
        # The names of the classes matter only through the categories that they select.
        spec=_digest(manifest.spec.model_dump(mode="json", exclude={"labels"})),
        frames=frames.digest,
        labels=truth.digest if truth else "",
        settings=_digest([_METHOD_VERSION, list(rivals), float(target)]),
    )


def reused_rivals(path: Path, key: RivalsKey) -> list[Curve]:
    earlier = read_report(path)
    causes = [
        text for part, text in _CAUSES.items() if getattr(earlier.rivals_key, part) != getattr(key, part)
    ]
    if causes:
        raise UsageError(
            f"the rivals in {path} cannot be reused: they were measured with {'; '.join(causes)}. "
            "Leave out --reuse to measure them anew."
        )
    return [curve for curve in earlier.curves if curve.kind == "rival"]


def _digest(value: object) -> str:
    return sha256_of(json.dumps(value, sort_keys=True).encode())
