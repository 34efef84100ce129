"""The server's TLS credentials, which follow their files."""

import logging

import grpc

from splitwire_common.errors import UsageError
from splitwire_common.tls_files import Pems, TlsFiles

logger = logging.getLogger(__name__)


class Certificates:
    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._in_use = files.read_checked()
        self._problem: str | None = None
        self._newest = self._handed_over = _configuration(self._in_use)
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._newest,
            self._fetch,  # type: ignore[arg-type]  # The stubs forget that None means no change.
            require_client_authentication=files.ca is not None,
        )

    def refresh(self) -> None:
        """Blocks. Files that cannot work leave the last good ones in use."""
        try:
            if self._files.read() != self._in_use:
                self._in_use = self._files.read_checked()
                self._newest = _configuration(self._in_use)
                logger.info("new connections get the renewed TLS files")
        except UsageError as error:
            if str(error) != self._problem:
                logger.warning("the old TLS files stay in use: %s", error)
            self._problem = str(error)
        else:
            self._problem = None

    def _fetch(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, on a thread that must not wait for a disk."""
        previous, newest = self._handed_over, self._newest
        self._handed_over = newest
        return None if newest is previous else newest


def _configuration(pems: Pems) -> grpc.ServerCertificateConfiguration:
    assert pems.key is not None
    assert pems.certificate is not None
    return grpc.ssl_server_certificate_configuration([(pems.key, pems.certificate)], pems.ca)
