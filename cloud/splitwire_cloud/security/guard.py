"""Refuses calls that lack a valid token, before their requests are read."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from splitwire_cloud.security.tokens import Tokens

logger = logging.getLogger(__name__)

# Proxies and probes hold no token.
_OPEN_PREFIX = "/grpc.health.v1.Health/"
LOG_INTERVAL_S = 10.0


def bearer_token(metadata: Iterable[Any] | None) -> str | None:
    for key, value in metadata or ():
        if key == "authorization":
            scheme, _, token = str(value).partition(" ")
            return token.strip() if scheme.lower() == "bearer" else None
    return None


class Guard(grpc.aio.ServerInterceptor):
    """It knows only what is open, so a service that is added later is guarded too."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.refusals = 0
        self._logged_at = -math.inf

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        token = bearer_token(handler_call_details.invocation_metadata)
        if (token and self._tokens.device_with(token)) or method.startswith(_OPEN_PREFIX):
            return await continuation(handler_call_details)
        code = grpc.StatusCode.UNAUTHENTICATED
        if not token:
            reason = "the call has no token. Give one from `splitwire token add`."
        elif self._tokens.is_readable:
            reason = "the token is unknown or revoked. Get a new one from `splitwire token add`."
        else:
            # The fault is this replica's, so the device should try again, perhaps at another.
            code, reason = grpc.StatusCode.UNAVAILABLE, "it cannot read its token file"

        async def refuse(requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
            self._record(method, context.peer(), reason)
            await context.abort(code, reason)

        # On the wire all calls are alike, and only for a stream does gRPC not read the request first.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _record(self, method: str, peer: str, reason: str) -> None:
        self.refusals += 1
        if (now := time.monotonic()) - self._logged_at >= LOG_INTERVAL_S:
            self._logged_at = now
            logger.warning("refused %.100r from %s (%d so far): %s", method, peer, self.refusals, reason)
