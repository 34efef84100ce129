"""What each type of sink has to provide."""

from abc import ABC, abstractmethod

from splitwire_common.errors import SplitwireError
from splitwire_edge.daemon.sinks.backlog import Backlog
from splitwire_edge.daemon.status import CameraState
from splitwire_edge.daemon.trouble import Trouble


class SinkError(SplitwireError):
    """A sink cannot be set up, or takes no records for now. The message holds no secret."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Destination(ABC):
    """Its constructor raises SinkError for settings that cannot work, and never waits for the network."""

    # For the status, so without secrets.
    target: str
    # Whether the sink's thread has something left to say after `stop`, which is worth a short wait.
    has_farewell = False

    @abstractmethod
    def deliver(self, backlog: Backlog, trouble: Trouble) -> None:
        """Settles records in order until the backlog closes, and clears `trouble` when things work.

        It runs on the sink's own thread and may block. After a SinkError it is called again.
        """

    @abstractmethod
    def release(self) -> None:
        """Frees files and sockets. Nothing is delivered afterwards."""

    # The rest is optional. Any thread calls these, and they must not block.

    def wake(self) -> None:  # noqa: B027
        """A record was added, for a destination that does not wait in `Backlog.peek`."""

    def stop(self) -> None:  # noqa: B027
        """The backlog has closed."""

    def camera_state(self, camera: str, state: CameraState | None) -> None:  # noqa: B027
        """None says that the camera was removed."""
