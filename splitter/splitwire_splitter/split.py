"""Splits a model and writes its bundle."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from splitwire_common.bundle import is_bundle, write_bundle
from splitwire_common.errors import InputSizeNeededError, ModelError, SpecError, UsageError
from splitwire_common.files import MemoryStore
from splitwire_common.manifest import Manifest, Route, StoredCut
from splitwire_common.progress import Progress, no_progress
from splitwire_splitter.calibration.check import check_fitted_route
from splitwire_splitter.calibration.graphs import fitted_route
from splitwire_splitter.calibration.result import Calibration, Calibrator
from splitwire_splitter.graph.batching import free_batch_axis
from splitwire_splitter.graph.cuts import Cut, allowed_cuts, best_cut
from splitwire_splitter.graph.features import feature_maps
from splitwire_splitter.graph.halves import bottom_half, top_half
from splitwire_splitter.graph.quantise import quantise_outputs
from splitwire_splitter.nets import in_both_formats
from splitwire_splitter.onnx_export import onnx_net
from splitwire_splitter.parity import check_route, checked_bottom, run_top, run_whole
from splitwire_splitter.prepare import ModelSource, PreparedModel, prepare
from splitwire_splitter.whole import store_whole

logger = logging.getLogger(__name__)

_STEPS = 5
_EXAMPLE_SIDE = 640


def split_model(
    source: ModelSource,
    output: Path,
    cut_names: Sequence[str],
    max_edge_share: float | None,
    progress: Progress = no_progress,
    calibrate: Calibrator | None = None,
) -> None:
    """Cuts at `cut_names`, or chooses the cut if there are none. Writes only if all checks pass."""
    if max_edge_share is not None and not 0 < max_edge_share <= 1:
        raise UsageError(f"the edge's share must be above 0 and up to 1, not {max_edge_share}")
    _check_output(output)
    progress("Reading the model", 0, _STEPS)
    prepared = _prepare_with_spec(source)
    progress("Cutting", 1, _STEPS)
    finder = prepared.cuts
    cuts = [finder.at(cut_names)] if cut_names else allowed_cuts(finder.legal_cuts(), max_edge_share)
    calibration = calibrate(prepared, cuts, progress) if calibrate else None
    cut = calibration.cut if calibration else best_cut(cuts)
    if cut.obstacle:
        advice = (
            "`splitwire inspect` shows which cuts TensorRT builds"
            if cut_names
            else "No suitable cut within --max-edge-share does better"
        )
        logger.warning("%s. ONNX Runtime can run this top net. %s.", cut.obstacle, advice)
    manifest, store = build_bundle(prepared, cut, Path(source.model).name, progress, calibration)
    progress("Writing the bundle", 4, _STEPS)
    write_bundle(output, manifest, store)
    progress("Writing the bundle", _STEPS, _STEPS)


def build_bundle(
    prepared: PreparedModel,
    cut: Cut,
    source_name: str,
    progress: Progress = no_progress,
    calibration: Calibration | None = None,
) -> tuple[Manifest, MemoryStore]:
    store = MemoryStore()
    plain_top, quantising_top = top_half(prepared.model, cut), top_half(prepared.model, cut)
    quantised = quantise_outputs(quantising_top, feature_maps(quantising_top.graph))
    bottom_model = bottom_half(prepared.model, cut)
    for half in (plain_top, quantising_top, bottom_model):
        free_batch_axis(half)
    lossless = Route(name="lossless", cut=0, codec="lossless", top=in_both_formats(plain_top, store))
    int8 = Route(name="int8", cut=0, codec="int8", top=onnx_net(quantising_top, store), quantised=quantised)
    fitted = [fitted_route(top_half(prepared.model, cut), calibration, store)] if calibration else []
    routes = (*fitted, int8, lossless)
    bottom = in_both_formats(bottom_model, store)
    whole = store_whole(prepared, store)

    progress("Running the whole model", 2, _STEPS)
    expected = run_whole(whole, prepared.spec.input, store)
    spec = prepared.settled_spec(expected)
    progress("Checking the halves against it", 3, _STEPS)
    crossing = run_top(lossless.top, spec.input, store)
    bottom = checked_bottom(bottom, crossing, expected, whole, store)

    nets = [*(net for route in routes for net in route.nets), bottom]
    graphs = [*(graph for net in nets for graph in net.graphs.values()), *whole.graphs]
    files = [*(f for graph in graphs for f in sorted(graph.files)), *(r.fit.tables for r in routes if r.fit)]
    manifest = Manifest(
        source=source_name.encode(errors="replace").decode(),
        spec=spec,
        total_macs=prepared.cuts.total_macs,
        cuts=(StoredCut(edge_macs=cut.edge_macs, bottom=bottom),),
        routes=routes,
        whole=whole,
        file_sizes={sha256: len(store.read(sha256)) for sha256 in files},
    )
    for route in routes:
        if route.fit and calibration:
            check_fitted_route(manifest, route, calibration, crossing, store)
        else:
            check_route(manifest, route, crossing, store)
    return manifest, store


def _prepare_with_spec(source: ModelSource) -> PreparedModel:
    try:
        prepared = prepare(source)
    except InputSizeNeededError:
        # A preset may bring a size, so one that is missing is the first thing to ask for.
        with contextlib.suppress(ModelError, SpecError):
            example = prepare(dataclasses.replace(source, input_size=_EXAMPLE_SIDE))
            _require_spec(example, f"Input (of a free size, here {_EXAMPLE_SIDE}; --input-size sets it)")
        raise
    _require_spec(prepared, "Input")
    return prepared


def _require_spec(prepared: PreparedModel, input_title: str) -> None:
    if not prepared.has_spec:
        fitting = prepared.fitting_presets()
        advice = f"Presets that fit these outputs: {', '.join(fitting)}" if fitting else "No preset fits them"
        raise UsageError(
            "the graph does not say how to prepare its input or read its outputs, "
            "so give --preset or --spec. "
            f"{input_title}: {prepared.original_input}. "
            f"Outputs: {', '.join(map(str, prepared.outputs))}. {advice}. "
            "For raw tensors, give a spec that has only an [input] table."
        )


def _check_output(output: Path) -> None:
    if output.is_dir():
        raise UsageError(f"{output} is a folder; a bundle is one file, such as {output / 'model.splitwire'}")
    if output.exists() and not is_bundle(output) and not (output.is_file() and output.stat().st_size == 0):
        raise UsageError(f"{output} exists and is not a bundle, so it is not replaced; choose another output")
