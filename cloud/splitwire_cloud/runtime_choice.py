"""Opens the bottom net in the runtime that was asked for, or in the best one."""

import logging

from splitwire_cloud.mxnet_runtime import MxnetRuntime
from splitwire_common.bundle import Bundle
from splitwire_common.errors import RuntimeUnavailableError
from splitwire_common.net import Net
from splitwire_common.runtimes.base import Runtime, RuntimeOptions
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime

logger = logging.getLogger(__name__)

RUNTIMES: dict[str, type[Runtime]] = {kind.name: kind for kind in (MxnetRuntime, OnnxRuntime)}


def open_cloud_runtime(name: str, bundle: Bundle, net: Net, options: RuntimeOptions) -> Runtime:
    runtime: Runtime
    if name != "auto":
        runtime, reason = RUNTIMES[name](net, bundle, options), "as asked"
    else:
        try:
            runtime, reason = MxnetRuntime(net, bundle, options), "it is installed and can run this net"
        except RuntimeUnavailableError as error:
            runtime, reason = OnnxRuntime(net, bundle, options), f"not mxnet, because: {error}"
    logger.info("%s: the bottom net runs in %s on %s (%s)", bundle.name, runtime.name, options.device, reason)
    return runtime
