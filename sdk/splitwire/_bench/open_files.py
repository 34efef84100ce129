"""Room for a socket a device."""

import sys

from splitwire_common.errors import UsageError

# For gRPC's own descriptors, the libraries and the standard streams.
_SPARE_FILES = 64


def allow_connections(count: int) -> None:
    """Raises this process's limit on open files as far as allowed. Windows has none for sockets."""
    if sys.platform != "win32":
        import resource

        needed = count + _SPARE_FILES
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS calls its hard limit infinite, and refuses a soft one that is.
        wanted = max(needed, hard) if hard != resource.RLIM_INFINITY else max(needed, soft)
        if soft in (resource.RLIM_INFINITY, wanted):
            return
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError) as error:
            limit = soft if hard == resource.RLIM_INFINITY else hard
            raise UsageError(
                f"{count:,} devices need {needed:,} open files, and this process may have {limit:,}. "
                "Raise the hard limit (`ulimit -Hn`), or share the devices among several runs."
            ) from error
