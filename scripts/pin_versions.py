"""Writes constraints.txt: the newest versions that resolve, for each supported Python. Needs `uv` on PATH."""

import collections
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = ("3.10", "3.11", "3.12")
HEADER = "# The tested versions; pyproject.toml has the ranges. Written by scripts/pin_versions.py."


def resolve(python: str) -> list[str]:
    command = [
        "uv",
        "pip",
        "compile",
        "--quiet",
        "--no-annotate",
        "--no-header",
        "--extra=all",
        "--extra=dev",
    ]
    target = [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_28", "--only-binary=:all:"]
    return subprocess.check_output([*command, *target, "pyproject.toml"], cwd=ROOT, text=True).split()


def main() -> None:
    pythons_by_pin = collections.defaultdict(list)
    for python in PYTHONS:
        for pin in resolve(python):
            pythons_by_pin[pin].append(python)
    lines = [HEADER]
    for pin, pythons in sorted(pythons_by_pin.items()):
        marker = " or ".join(f"python_version == '{python}'" for python in pythons)
        lines.append(pin if len(pythons) == len(PYTHONS) else f"{pin}; {marker}")
    (ROOT / "constraints.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
