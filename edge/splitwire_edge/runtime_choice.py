"""Opens the top net in the runtime that was asked for, or in the best one."""

import dataclasses
import logging

from splitwire_common.errors import RuntimeUnavailableError
from splitwire_common.files import FileStore
from splitwire_common.gpus import NoDriverError
from splitwire_common.manifest import Manifest, Route
from splitwire_common.runtimes.base import Runtime, RuntimeOptions
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime
from splitwire_edge.tensorrt.runtime import TensorRtRuntime
from splitwire_edge.tensorrt.settings import EngineSettings

logger = logging.getLogger(__name__)

EDGE_RUNTIMES = ("auto", "tensorrt", "onnxruntime")


def open_edge_runtime(
    name: str,
    manifest: Manifest,
    route: Route,
    store: FileStore,
    options: RuntimeOptions,
    settings: EngineSettings,
) -> Runtime:
    level, reason = logging.INFO, "as asked"
    if name != "onnxruntime":
        crossing = tuple(tensor.name for tensor in manifest.cuts[route.cut].bottom.inputs)
        try:
            engine = TensorRtRuntime(
                route.top, store, options, dataclasses.replace(settings, crossing=crossing)
            )
        except RuntimeUnavailableError as error:
            # Only TensorRT has FP16, so to ask for that is to ask for it.
            if name == "tensorrt" or settings.precision != "fp32":
                raise RuntimeUnavailableError(
                    f"{str(error).rstrip('.')}. The edge runtime onnxruntime runs on the CPU, in fp32."
                ) from error
            if isinstance(error.__cause__, NoDriverError):
                reason = "not tensorrt, because there is no NVIDIA driver"
            else:
                # On a machine that has a GPU, users expect it to be used.
                level, reason = logging.WARNING, f"not tensorrt, because: {error}"
        else:
            logger.info("the top net runs in tensorrt on %s", engine.where)
            return engine
    runtime = OnnxRuntime(route.top, store, options)
    logger.log(level, "the top net runs in onnxruntime on %s (%s)", options.device, reason)
    return runtime
