"""Checks of the address to listen on, whose failures gRPC would report without a cause."""

import errno
import ipaddress
import os
import socket

from splitwire_cloud.config import SecurityConfig, ServerConfig
from splitwire_common.errors import ListenError, UsageError
from splitwire_common.wire.settings import split_address


def check_listen_address(config: ServerConfig) -> None:
    address = config.listen
    host, port = split_address(address)
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ListenError(f"cannot listen on {address}: the host name is unknown") from error
    is_loopback = all(ipaddress.ip_address(found[4][0]).is_loopback for found in candidates)
    if not is_loopback and not config.insecure:
        _check_is_protected(address, config.security)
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


def _check_is_protected(address: str, security: SecurityConfig) -> None:
    dangers, remedies = [], []
    if not security.tls_cert:
        dangers.append(f"{'frames and tokens' if security.tokens else 'frames'} would travel unencrypted")
        remedies.append("--tls-cert with --tls-key")
    if not (security.tokens or security.tls_client_ca):
        dangers.append("anyone who can reach this machine could use and download the models")
        remedies.append("--tokens or --tls-client-ca")
    if dangers:
        raise UsageError(
            f"on {address}, {', and '.join(dangers)}. Add {', and '.join(remedies)}. "
            "Add --insecure instead if the network is trusted, or a proxy in front sees to this."
        )
