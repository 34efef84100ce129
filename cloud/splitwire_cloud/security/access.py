"""Who may call the server, as its files say at this moment."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import grpc

from splitwire_cloud.config import SecurityConfig
from splitwire_cloud.security.certificates import Certificates
from splitwire_cloud.security.guard import Guard, bearer_token
from splitwire_cloud.security.tokens import Tokens
from splitwire_common.errors import UsageError
from splitwire_common.text import printable
from splitwire_common.tls_files import TlsFiles

logger = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

POLL_S = 1.0
_MAX_NAME_LENGTH = 253


class Security:
    def __init__(self, config: SecurityConfig) -> None:
        """Raises UsageError for files that are unreadable, mismatched, encrypted or half given."""
        if bool(config.tls_cert) != bool(config.tls_key):
            missing = "--tls-key" if config.tls_cert else "--tls-cert"
            raise UsageError(f"TLS takes a certificate and its key; add {missing}")
        if config.tls_client_ca and not config.tls_cert:
            raise UsageError("client certificates are part of TLS; add --tls-cert and --tls-key")
        files = TlsFiles(config.tls_client_ca, config.tls_cert, config.tls_key)
        self._has_client_ca = config.tls_client_ca is not None
        self._certificates = Certificates(files) if config.tls_cert else None
        self._tokens = Tokens(config.tokens) if config.tokens else None
        self._guard = Guard(self._tokens) if self._tokens else None
        self.interceptors: list[grpc.aio.ServerInterceptor] = [self._guard] if self._guard else []
        self.credentials = self._certificates.credentials if self._certificates else None

    @property
    def refusals(self) -> int:
        """Calls refused for their token. gRPC does not tell of handshakes that fail."""
        return self._guard.refusals if self._guard else 0

    def device_of(self, context: Context) -> str | None:
        """The token's device, or else the name in the client's certificate."""
        return self._token_holder(context) or (_certificate_name(context) if self._has_client_ca else None)

    def is_still_allowed(self, context: Context) -> bool:
        return self._tokens is None or self._token_holder(context) is not None

    async def watch(self, on_change: Callable[[], None]) -> NoReturn:
        """Follows the files, and calls `on_change` on this loop whenever the tokens have changed."""
        while True:
            await asyncio.sleep(POLL_S)
            try:
                if await asyncio.to_thread(self._refresh):
                    on_change()
            except Exception:
                # If this task ended, no later revocation would take effect.
                logger.exception("cannot apply a change to the tokens or certificates")

    def _refresh(self) -> bool:
        if self._certificates:
            self._certificates.refresh()
        return self._tokens is not None and self._tokens.refresh()

    def _token_holder(self, context: Context) -> str | None:
        token = bearer_token(context.invocation_metadata())
        return self._tokens.device_with(token) if self._tokens and token else None


def _certificate_name(context: Context) -> str | None:
    properties = context.auth_context()
    for kind in ("x509_common_name", "x509_subject_alternative_name"):
        # gRPC reports a missing common name as an empty one.
        for name in filter(None, properties.get(kind, ())):
            return printable(name.decode(errors="replace"))[:_MAX_NAME_LENGTH]
    return None
