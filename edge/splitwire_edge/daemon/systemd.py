"""What the daemon tells systemd: that it is ready, alive, reloading or stopping."""

import logging
import os
import socket

logger = logging.getLogger(__name__)

# Two beats in a row may come late or be lost.
_BEATS_PER_TIMEOUT = 3


def notify(*lines: str) -> None:
    """Sends assignments such as `READY=1`, if systemd listens. It never blocks or raises."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    # A line break in a status text would start an assignment of its own.
    message = "\n".join(" ".join(line.replace("\0", " ").splitlines()) for line in lines)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            target = "\0" + address[1:] if address.startswith("@") else address
            sender.sendto(message.encode(errors="replace"), target)
    except OSError as error:
        logger.warning("cannot notify systemd at %s: %s", address, error.strerror or error)


def watchdog_interval_s() -> float | None:
    """How often to send `WATCHDOG=1`, or None if no watchdog watches this process."""
    timeout_us = os.environ.get("WATCHDOG_USEC")
    own = str(os.getpid())
    if not timeout_us or (os.environ.get("WATCHDOG_PID") or own) != own:
        return None
    if not timeout_us.isdecimal():
        logger.warning("WATCHDOG_USEC is %r and no number, so the watchdog is not served", timeout_us)
        return None
    return int(timeout_us) / 1e6 / _BEATS_PER_TIMEOUT or None
