"""What is coded for one crossing tensor, and its form inside the coder."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from splitwire_common.codecs.bitstream.constants import MAX_COARSENESS, MAX_COEFFICIENT
from splitwire_common.errors import TensorError

Shape: TypeAlias = tuple[int, int, int]


class Plane(NamedTuple):
    # Components x rows x columns, in fine fixed point.
    coefficients: NDArray[np.int32]
    # Rows x columns: by how many half octaves each block's step exceeds the level's.
    coarseness: NDArray[np.int32]


class Blocks(NamedTuple):
    """A plane in coding order: a row of `values` for each block."""

    values: NDArray[np.int32]
    coarseness: NDArray[np.int32]


def to_blocks(plane: Plane, shape: Shape) -> Blocks:
    """Always a copy. Raises TensorError for anything that the kernels could not take."""
    _check("coefficients", plane.coefficients, shape, -MAX_COEFFICIENT, MAX_COEFFICIENT)
    _check("coarseness", plane.coarseness, shape[1:], 0, MAX_COARSENESS)
    return Blocks(plane.coefficients.reshape(shape[0], -1).T.copy(), plane.coarseness.flatten())


def to_plane(blocks: Blocks, shape: Shape) -> Plane:
    """Always a copy."""
    return Plane(blocks.values.T.copy().reshape(shape), blocks.coarseness.reshape(shape[1:]).copy())


def _check(name: str, array: NDArray[np.int32], shape: tuple[int, ...], lowest: int, highest: int) -> None:
    if array.dtype != np.int32 or array.shape != shape:
        raise TensorError(f"a plane has {name} of {array.dtype} {array.shape}; expected int32 {shape}")
    if array.min() < lowest or array.max() > highest:
        raise TensorError(
            f"a plane has {name} from {array.min()} to {array.max()}; expected {lowest} to {highest}"
        )
