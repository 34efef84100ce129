"""Runs the kernels over a frame. Importing this loads numba."""

from collections.abc import Sequence

import numpy as np

from splitwire_common.codecs.bitstream import range_coder
from splitwire_common.codecs.bitstream.blocks import code_plane
from splitwire_common.codecs.bitstream.constants import MODE_AT, PROBABILITIES, Integers
from splitwire_common.codecs.bitstream.estimates import prediction_gain
from splitwire_common.codecs.bitstream.history import PlaneState
from splitwire_common.codecs.bitstream.plane import Blocks, Shape
from splitwire_common.codecs.bitstream.range_coder import RangeCoder
from splitwire_common.codecs.bitstream.tables import POSITIONS, PlaneTables
from splitwire_common.codecs.bitstream.workspace import Workspace, make_trellis, make_workspace
from splitwire_common.errors import TensorError

# Room for a level's decisions at 11 bits each, its escape and its raw bits, or for a block's header.
_MAX_SYMBOL_BYTES = 32
# Predicted blocks start from the statistics of stills, which they must be quick to leave.
_BORROWED_EXPERIENCE = 16
_EVEN_ODDS = 2**15 << 8
_INTERIOR = POSITIONS // 2


class PlanePass:
    """Codes planes of one shape. It keeps nothing between calls."""

    def __init__(self, tables: PlaneTables, shape: Shape) -> None:
        self._tables = tables
        self._components, rows, self._columns = shape
        self._blocks = rows * self._columns
        self.max_bytes = _MAX_SYMBOL_BYTES * self._blocks * (self._components + 1)
        self._probabilities = np.full(PROBABILITIES, _EVEN_ODDS, np.int32)
        self._probabilities[:MODE_AT] = np.tile(tables.probabilities << 8, 2) | np.concatenate(
            [tables.experience, np.minimum(tables.experience, _BORROWED_EXPERIENCE)]
        )

    def run(
        self, coder: RangeCoder, source: Blocks | None, step_index: int, previous: PlaneState | None
    ) -> tuple[PlaneState, Workspace]:
        """Leaves `previous` as it is. A decoder has no source, and a key frame no previous state."""
        state = self._blank_state() if previous is None else PlaneState(*(array.copy() for array in previous))
        work = make_workspace(self._tables, self._blocks)
        code_plane(
            coder,
            self._tables,
            state,
            work,
            make_trellis(self._components),
            source or Blocks(state.values, state.coarseness),
            self._columns,
            step_index,
            previous is not None,
        )
        return (state._replace(background=state.values) if previous is None else state), work

    def prediction_gain(self, source: Blocks, previous: Integers, step_index: int) -> int:
        return prediction_gain(source, previous, self._tables.means[_INTERIOR], self._columns, step_index)

    def _blank_state(self) -> PlaneState:
        values = np.empty((self._blocks, self._components), np.int32)
        coarseness, rest = np.zeros((2, self._blocks), np.int32)
        return PlaneState(values, coarseness, values, rest, self._probabilities.copy())


class FramePass:
    """Codes all planes of a frame with one range coder. `previous` is None for a key frame."""

    def __init__(self, tables: Sequence[PlaneTables], shapes: Sequence[Shape]) -> None:
        self._planes = [PlanePass(*pair) for pair in zip(tables, shapes, strict=True)]
        # Compile now, so that no frame waits for it.
        trial = PlanePass(tables[0], (shapes[0][0], 1, 1))
        state, _ = trial.run(range_coder.start_decoding(b""), None, 0, None)
        trial.prediction_gain(Blocks(state.values, state.coarseness), state.values, 0)

    def encode(
        self, sources: Sequence[Blocks], step_index: int, previous: Sequence[PlaneState] | None
    ) -> tuple[bytes, list[PlaneState]]:
        coder = range_coder.start_encoding(sum(plane.max_bytes for plane in self._planes))
        states = self._run(coder, sources, step_index, previous)
        return range_coder.finish_encoding(coder), states

    def decode(self, body: bytes, step_index: int, previous: Sequence[PlaneState] | None) -> list[PlaneState]:
        coder = range_coder.start_decoding(body)
        states = self._run(coder, None, step_index, previous)
        if unread := range_coder.unread_bytes(coder):
            raise TensorError(f"the coded frame is damaged: {unread:,} bytes follow its end")
        return states

    def prediction_gain(
        self, sources: Sequence[Blocks], previous: Sequence[PlaneState], step_index: int
    ) -> int:
        return sum(
            plane.prediction_gain(source, state.values, step_index)
            for plane, source, state in zip(self._planes, sources, previous, strict=True)
        )

    def _run(
        self,
        coder: RangeCoder,
        sources: Sequence[Blocks] | None,
        step_index: int,
        previous: Sequence[PlaneState] | None,
    ) -> list[PlaneState]:
        return [
            plane.run(
                coder, sources[index] if sources else None, step_index, previous[index] if previous else None
            )[0]
            for index, plane in enumerate(self._planes)
        ]
