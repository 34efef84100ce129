"""The file that carries the cameras' objects across a restart."""

import contextlib
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from splitwire_common.files import atomic_write
from splitwire_edge.daemon.database import StateError
from splitwire_edge.daemon.events.scene import Scene
from splitwire_edge.daemon.trouble import Trouble

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A quiet scene is saved after each event, and a busy one this often, which spares the SD card.
_SAVE_EVERY_S = 60.0
_SAVES_IN_A_BURST = 5

_SCENE = TypeAdapter(Scene)


def plain(scene: Scene) -> object:
    """A copy that is fit for `StateFile.save`. Short visits are many, and matter only for moments."""
    return _SCENE.dump_python(scene, exclude={"visits": {"short"}})


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "objects.json"
        self._trouble = Trouble("events")
        # On the monotonic clock.
        self.next_save_at = time.monotonic() - _SAVES_IN_A_BURST * _SAVE_EVERY_S

    def load(self) -> dict[str, Scene]:
        """Raises StateError for a file that is newer or cannot be read."""
        for partial in self._path.parent.glob(".*.partial"):
            with contextlib.suppress(OSError):
                partial.unlink()
        try:
            content = json.loads(self._path.read_bytes())
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise StateError(
                    f"{self._path} has format version {version}, which is newer than this splitwire reads "
                    f"(up to {FORMAT_VERSION}). Upgrade splitwire, or delete the file."
                )
            return {camera: _SCENE.validate_python(scene) for camera, scene in content["cameras"].items()}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise StateError(
                f"cannot read {self._path}: {error.strerror}. Give state_dir a folder that can be used."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError):
            logger.error("%s is damaged, so the objects in view will be reported once more", self._path)
            return {}

    def save(self, cameras: Mapping[str, object]) -> bool:
        """Whether it worked."""
        earliest = time.monotonic() - _SAVES_IN_A_BURST * _SAVE_EVERY_S
        self.next_save_at = max(self.next_save_at, earliest) + _SAVE_EVERY_S
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, "cameras": cameras}).encode())
        except OSError as error:
            self._trouble.report(
                f"cannot write {self._path}: {error.strerror}. Until its disk has room, a restart reports "
                "the objects in view once more."
            )
            return False
        self._trouble.clear()
        return True
