"""The RPCs of inference.GRPCInferenceService. They raise our errors, which binding.py turns into statuses."""

import importlib.metadata
from typing import Any, Protocol, TypeAlias

import grpc

from splitwire_cloud.oip import open_inference_pb2 as pb
from splitwire_cloud.oip import tensors
from splitwire_cloud.repository import Repository, Version
from splitwire_common.detections import Detections
from splitwire_common.errors import ModelNotFoundError, UsageError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_PLATFORM = "splitwire"
_NO_HEAD = "has no head, so it gives raw tensors only, which this protocol does not carry"


class Backend(Protocol):
    @property
    def is_ready(self) -> bool: ...

    async def detect_image(
        self, version: Version, image: bytes, min_score: float | None, nms_iou: float | None, context: Context
    ) -> Detections:
        """Runs both halves on an encoded picture. Boxes are in the upright picture's pixels."""


class OpenInferenceService:
    def __init__(self, repository: Repository, backend: Backend) -> None:
        self._repository, self._backend = repository, backend
        self._release = importlib.metadata.version("splitwire")

    async def ServerLive(self, request: pb.ServerLiveRequest, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: pb.ServerReadyRequest, context: Context) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._backend.is_ready)

    async def ModelReady(self, request: pb.ModelReadyRequest, context: Context) -> pb.ModelReadyResponse:
        try:
            version = self._repository.find(request.name, request.version)
        except ModelNotFoundError:
            # As Triton does: clients poll this while they wait for a model.
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=not self._obstacle(version))

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name=_PLATFORM, version=self._release, extensions=["model_configuration", "parameters"]
        )

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        name = self._detector(request.name, request.version).name
        versions = [tag for each in self._repository.versions() if each.name == name for tag in _tags(each)]
        response = pb.ModelMetadataResponse(name=name, versions=versions, platform=_PLATFORM)
        response.inputs.add(name=tensors.INPUT, datatype="BYTES", shape=[1])
        for output_name, output in tensors.OUTPUTS.items():
            response.outputs.add(name=output_name, datatype=output.datatype, shape=output.shape)
        return response

    async def ModelInfer(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        version = self._detector(request.model_name, request.model_version)
        image, outputs = tensors.image_of(request), tensors.outputs_of(request)
        min_score, nms_iou = tensors.thresholds_of(request)
        found = await self._backend.detect_image(version, image, min_score, nms_iou, context)
        tag = request.model_version if request.model_version in version.labels else version.tag
        response = pb.ModelInferResponse(model_name=version.name, model_version=tag, id=request.id)
        tensors.add_outputs(response, found, outputs)
        return response

    async def ModelConfig(self, request: pb.ModelConfigRequest, context: Context) -> pb.ModelConfigResponse:
        config = pb.ModelConfig(name=self._detector(request.name, request.version).name, platform=_PLATFORM)
        config.input.add(name=tensors.INPUT, data_type="TYPE_STRING", dims=[1])
        for name, output in tensors.OUTPUTS.items():
            config.output.add(name=name, data_type=f"TYPE_{output.datatype}", dims=output.shape)
        return pb.ModelConfigResponse(config=config)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: Context
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            raise UsageError("the server's repository has no name; leave repository_name empty")
        response = pb.RepositoryIndexResponse()
        for version in self._repository.versions():
            reason = self._obstacle(version)
            if not (reason and request.ready):
                for tag in _tags(version):
                    state = "UNAVAILABLE" if reason else "READY"
                    response.models.add(name=version.name, version=tag, state=state, reason=reason)
        return response

    def _detector(self, name: str, tag: str) -> Version:
        version = self._repository.find(name, tag)
        if not version.bundle.manifest.spec.head:
            raise UsageError(f"the model {version.name!r} {_NO_HEAD}; use splitwire's own client")
        return version

    def _obstacle(self, version: Version) -> str:
        if not version.bundle.manifest.spec.head:
            return f"it {_NO_HEAD}"
        return "" if self._backend.is_ready else "the server is not ready"


def _tags(version: Version) -> tuple[str, ...]:
    return version.labels or (version.tag,)
