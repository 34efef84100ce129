"""The server's life: load, listen, stop."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from splitwire_cloud.listening import check_listen_address
from splitwire_cloud.served_model import ServedModel
from splitwire_cloud.service import InferenceService
from splitwire_common.bundle import Bundle
from splitwire_common.errors import ListenError, UsageError
from splitwire_common.extras import require
from splitwire_common.limits import DEFAULT_MAX_MESSAGE_BYTES
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import inference_pb2_grpc as rpc
from splitwire_common.wire.settings import (
    DEFAULT_ADDRESS,
    KEEPALIVE,
    Keepalive,
    server_options,
    split_address,
)

logger = logging.getLogger(__name__)

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["SplitInference"].full_name
# Edges send unanswered frames again when they reconnect, so a short grace loses nothing.
_STOP_GRACE_S = 1.0


@dataclass(frozen=True)
class ServerConfig:
    listen: str = DEFAULT_ADDRESS
    insecure: bool = False
    runtime: str = "auto"
    runtime_options: RuntimeOptions = field(default_factory=RuntimeOptions)
    window: int = 8
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES
    keepalive: Keepalive = KEEPALIVE


@contextlib.asynccontextmanager
async def serving(paths: Sequence[Path], config: ServerConfig) -> AsyncIterator[str]:
    """Serves the bundles for the length of the block, and gives the address. Every model is warm by then."""
    health = require("grpc_health.v1.health", extra="cloud")
    health_rpc = require("grpc_health.v1.health_pb2_grpc", extra="cloud")
    health_pb = require("grpc_health.v1.health_pb2", extra="cloud")
    reflection = require("grpc_reflection.v1alpha.reflection", extra="cloud")
    check_listen_address(config.listen, config.insecure)
    with contextlib.ExitStack() as cleanup:
        models = []
        for path in _with_distinct_names(paths):
            model = ServedModel(cleanup.enter_context(Bundle(path)))
            cleanup.callback(model.close)
            models.append(model)
        for model in models:
            await model.open(config.runtime, config.runtime_options)

        server = grpc.aio.server(options=server_options(config.max_message_bytes, config.keepalive))
        service = InferenceService(models, config.window, config.max_message_bytes)
        rpc.add_SplitInferenceServicer_to_server(service, server)
        readiness = health.aio.HealthServicer()
        health_rpc.add_HealthServicer_to_server(readiness, server)
        await readiness.set(SERVICE_NAME, health_pb.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        try:
            address = f"{split_address(config.listen)[0]}:{server.add_insecure_port(config.listen)}"
        except RuntimeError as error:
            raise ListenError(
                f"cannot listen on {config.listen}: another program has just taken it"
            ) from error
        await server.start()
        logger.info("serving %s on %s", ", ".join(model.bundle.name for model in models), address)
        try:
            yield address
        finally:
            await readiness.enter_graceful_shutdown()
            await server.stop(_STOP_GRACE_S)


def _with_distinct_names(paths: Sequence[Path]) -> Sequence[Path]:
    seen: dict[str, Path] = {}
    for path in paths:
        if path.stem in seen:
            raise UsageError(
                f"{seen[path.stem]} and {path} would both be the model {path.stem!r}; rename one"
            )
        seen[path.stem] = path
    return paths
