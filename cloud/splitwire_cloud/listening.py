"""Checks of the address to listen on, whose failures gRPC would report without a cause."""

import errno
import ipaddress
import os
import socket

from splitwire_common.errors import ListenError, UsageError
from splitwire_common.wire.settings import split_address


def check_listen_address(address: str, insecure: bool) -> None:
    host, port = split_address(address)
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ListenError(f"cannot listen on {address}: the host name is unknown") from error
    if not insecure and not all(ipaddress.ip_address(found[4][0]).is_loopback for found in candidates):
        raise UsageError(
            f"on {address}, anyone who can reach this machine could use and download the models, and frames "
            "would travel unencrypted. Add --insecure if the network is trusted, or put a TLS proxy in front."
        )
    failures = []
    for family, kind, protocol, _, endpoint in candidates:
        try:
            with socket.socket(family, kind, protocol) as probe:
                # As gRPC does, so that a restart need not wait. On Windows this option means port reuse.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
                probe.bind(endpoint)
        except OSError as error:
            # gRPC would be content with a name's other address, and leave this one to the other program.
            if error.errno == errno.EADDRINUSE:
                raise ListenError(
                    f"cannot listen on {address}: the port is already in use. "
                    "Stop the program that has it, or choose another with --listen."
                ) from error
            failures.append(error)
    if len(failures) == len(candidates):
        raise ListenError(f"cannot listen on {address}: {failures[0].strerror}") from failures[0]
