"""Describes this machine, so that a profile says where it was made."""

import contextlib
import platform
import re
from importlib.metadata import version
from pathlib import Path

from splitwire_common.bundle import model_name
from splitwire_common.threads import usable_cores
from splitwire_splitter.planning.profile_file import Machine


def this_machine() -> Machine:
    return Machine(
        name=model_name(platform.node()) or "unnamed",
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        cores=usable_cores(),
        splitwire=version("splitwire"),
    )


def _processor() -> str:
    # A Jetson's or a Raspberry Pi's board says more than its cores do.
    for path, pattern in (
        ("/proc/device-tree/model", r"([^\0]+)"),
        ("/proc/cpuinfo", r"model name\s*: (.+)"),
    ):
        with contextlib.suppress(OSError):
            if match := re.search(pattern, Path(path).read_text(errors="replace")):
                return match[1].strip()
    return platform.processor() or platform.machine()
