"""Fits the entropy coder's tables, by running the real encoder and learning from what it coded."""

from collections.abc import Sequence

import numpy as np

from splitwire_common.codecs.bitstream import Plane, range_coder
from splitwire_common.codecs.bitstream import constants as c
from splitwire_common.codecs.bitstream.passes import PlanePass
from splitwire_common.codecs.bitstream.plane import to_blocks
from splitwire_common.codecs.bitstream.tables import PlaneTables, pack_tables
from splitwire_splitter.calibration.tables_prediction import fit_prediction


def fit_tables(frames: Sequence[Sequence[Plane]], step_indices: Sequence[int]) -> bytes:
    return pack_tables([_fit_plane(planes, list(step_indices)) for planes in zip(*frames, strict=True)])


def _fit_plane(planes: Sequence[Plane], step_indices: list[int]) -> PlaneTables:
    shape = planes[0].coefficients.shape
    sources = [to_blocks(plane, shape) for plane in planes]
    values = np.stack([source.values for source in sources]).reshape(-1, *shape[1:], shape[0])
    coarseness = np.stack([plane.coarseness for plane in planes])
    tables = PlaneTables(
        *fit_prediction(values, coarseness, step_indices),
        scale_weights=np.tile(np.array([200, 250, 100, 300, 1000, 1500], np.int32), (c.CLASSES, 1)),
        point_offsets=np.zeros((c.CONTEXTS, 2, 2), np.int32),
        probabilities=np.full(c.SET_SIZE, 2**15, np.int32),
        experience=np.zeros(c.SET_SIZE, np.int32),
    )
    for count in (20, 20, 20, 200):
        tally = np.zeros((c.PROBABILITIES, 2), np.int64)
        plane_pass = PlanePass(tables, shape)
        for index, source in enumerate(sources[:count]):
            coder = range_coder.start_encoding(plane_pass.max_bytes, tally)
            plane_pass.run(coder, source, step_indices[index % len(step_indices)], None)
        zeros, total = tally[: c.SET_SIZE, 0], tally[: c.SET_SIZE].sum(axis=1)
        chances = np.clip(65536 * (zeros + 0.5) / (total + 1), c.MIN_PROBABILITY, 65536 - c.MIN_PROBABILITY)
        tables = tables._replace(
            probabilities=chances.astype(np.int32), experience=np.minimum(total, 255).astype(np.int32)
        )
    return tables
