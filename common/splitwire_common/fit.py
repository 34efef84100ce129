"""What the manifest says about a fitted codec. See docs/bundle.md."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from splitwire_common.net import ONNX, Net, Sha256
from splitwire_common.schema import Record

MAX_STEP_INDEX = 127
MAX_GAIN = 1.125

Agreement: TypeAlias = Annotated[float, Field(ge=0, le=100)]
Macs: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]


class TransformedTensor(Record):
    """The outputs of the top net that stand for one crossing tensor."""

    # int32, 1 x components x rows x columns.
    coefficients: str
    # int32, 1 x 1 x rows x columns: by how many half octaves each block's step exceeds the level's.
    coarseness: str
    # float32, 1 x 1: the largest magnitude before the cast to integers, or NaN if there was one.
    peak: str


class Level(Record):
    # In eighths of an octave.
    step_index: int = Field(ge=0, le=MAX_STEP_INDEX)
    # For the decoded coefficients. Quantising drops weak detail, and a detector takes weaker features for
    # weaker evidence, which costs more than noise of the same size does.
    gain: float = Field(default=1.0, ge=1, le=MAX_GAIN)
    # Both on the held-out frames, each sent as a key frame.
    wire_bytes: NonNegativeFloat
    agreement: Agreement


class Upload(Record):
    """A compressed picture of the network's size in place of tensors, on the same frames."""

    codec: str
    quality: int
    chroma: Literal["420", "444"]
    wire_bytes: NonNegativeFloat
    agreement: Agreement


class Findings(Record):
    """What a calibration measured, and how it came about."""

    # Level 1, with the fewest bytes, comes first.
    levels: tuple[Level, ...] = Field(min_length=1)
    default_level: PositiveInt
    uploads: tuple[Upload, ...]
    sensitivity: Literal["gradients", "forward"]
    fitted_frames: NonNegativeInt
    held_out_frames: NonNegativeInt


class Fit(Findings):
    # By crossing tensor, in the order of the bitstream. The top net gives all others as they are.
    tensors: dict[str, TransformedTensor] = Field(min_length=1)
    # From the decoded coefficients and coarseness, under the top net's names, to those crossing tensors.
    synthesis: Net
    # The entropy coder's integer tables.
    tables: Sha256
    # The codec's own multiply-adds, which the edge's share leaves out.
    edge_macs: Macs
    cloud_macs: Macs

    @model_validator(mode="after")
    def _check(self) -> "Fit":
        if self.default_level > len(self.levels):
            raise ValueError("the default level is not among the levels")
        if ONNX not in self.synthesis.graphs:
            raise ValueError("the synthesis net has no ONNX graph")
        return self
