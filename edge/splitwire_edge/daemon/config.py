"""The daemon's settings. docs/edge.md explains each key."""

import socket
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, SecretStr

from splitwire_common.schema import Record
from splitwire_common.spec import Fraction

Seconds: TypeAlias = Annotated[float, Field(gt=0, lt=1e6)]
Megabytes: TypeAlias = Annotated[float, Field(ge=1, le=1e6)]
Secret: TypeAlias = SecretStr

MEGABYTE = 1_000_000


class TlsConfig(Record):
    # Without it, the system's authorities are trusted.
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None


class ZoneConfig(Record):
    name: str
    # A polygon's corners as x, y in shares of the picture, so that they hold at any resolution.
    points: tuple[tuple[Fraction, Fraction], ...] = Field(min_length=3)
    exclude: bool = False


class CameraConfig(Record):
    name: str
    # An address, which may hold a password, or an absolute path.
    source: Secret
    username: str | None = None
    password: Secret | None = None
    model: str | None = None
    max_fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    # The share of the picture that has to change. None lets every frame through.
    motion: Fraction | None = None
    # Labels or class numbers. None keeps all.
    classes: tuple[str | int, ...] | None = None
    min_score: Fraction | None = None
    zones: tuple[ZoneConfig, ...] = ()
    stall_timeout_s: Seconds = 10
    # "auto", "none", or one of FFmpeg's device types.
    hardware_decoding: str = "auto"


class _SinkConfig(Record):
    # "events" needs the table [events].
    send: tuple[Literal["frames", "events"], ...] = ("frames", "events")
    # Whether frames without detections are left out.
    skip_empty: bool = False
    # For records that the sink has not taken yet.
    outbox_mb: Megabytes = 50


class JsonlConfig(_SinkConfig):
    type: Literal["jsonl"]
    path: Path
    rotate_mb: Annotated[float, Field(gt=0, le=1e6)] = 100
    keep_files: Annotated[int, Field(ge=1, le=10_000)] = 5


class MqttConfig(_SinkConfig):
    type: Literal["mqtt"]
    host: str
    # 1883, or 8883 with TLS.
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    # The prefix of all topics. By default splitwire/DEVICE.
    topic: str | None = None
    username: str | None = None
    password: Secret | None = None
    tls: TlsConfig | None = None


class WebhookConfig(_SinkConfig):
    type: Literal["webhook"]
    url: Secret
    headers: dict[str, Secret] = {}
    timeout_s: Seconds = 10
    tls: TlsConfig | None = None


SinkConfig: TypeAlias = Annotated[JsonlConfig | MqttConfig | WebhookConfig, Field(discriminator="type")]


class EventsConfig(Record):
    # In how many frames an object has to be seen before it is reported.
    min_frames: Annotated[int, Field(ge=1, le=1000)] = 3
    # For how long answered frames have to miss it before it has left.
    leave_after_s: Seconds = 5
    # 0 keeps none.
    snapshots_mb: Annotated[float, Field(ge=0, le=1e6)] = 200


class Config(Record):
    # In the order of preference.
    server: tuple[str, ...] = Field(min_length=1)
    state_dir: Path
    cameras: tuple[CameraConfig, ...] = Field(min_length=1)
    sinks: tuple[SinkConfig, ...] = Field(min_length=1)
    device: str = Field(default_factory=socket.gethostname)

    tls: TlsConfig | None = None
    token: Secret | None = None
    timeout_s: Seconds = 30
    window: Annotated[int, Field(ge=1, le=256)] = 8
    target_delay_s: Seconds = 0.5

    # For cameras that name none. None suits a server with one model.
    model: str | None = None
    model_check_s: Seconds = 60
    codec: Literal["lossless", "int8", "fitted"] | None = None
    level: Annotated[int, Field(ge=1)] | None = None
    runtime: Literal["auto", "tensorrt", "onnxruntime"] = "auto"
    precision: Literal["fp32", "fp16"] = "fp32"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None

    outage: Literal["spool", "local"] = "spool"
    spool_mb: Megabytes = 500
    events: EventsConfig | None = None
    # HOST:PORT of the status page, metrics and health, or False. None takes the default if that is free.
    listen: str | Literal[False] | None = None
