"""A part's current problem, logged so that months of it do not fill the journal."""

import logging
import math
import time

logger = logging.getLogger(__name__)

_QUIET_S = 60


class Trouble:
    """Logs changes only, and of a part that flaps, one failure and one recovery a minute."""

    def __init__(self, part: str) -> None:
        self.text = ""
        self._part = part
        self._logged = ""
        self._logged_at = -math.inf

    def report(self, text: str, defect: Exception | None = None) -> None:
        self.text = text
        if text != self._logged and time.monotonic() - self._logged_at >= _QUIET_S:
            self._logged, self._logged_at = text, time.monotonic()
            logger.warning("%s: %s", self._part, text, exc_info=defect)

    def clear(self) -> None:
        self.text = ""
        if self._logged:
            self._logged = ""
            logger.info("%s works again", self._part)
