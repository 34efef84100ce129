"""Sensitivity by back-propagation: through the head by tracing it, and through the bottom net in MXNet."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from splitwire_cloud.mxnet_graph import read_graph
from splitwire_cloud.mxnet_loader import arity, load_mxnet, reason, set_threads
from splitwire_cloud.mxnet_symbol import CARRIERS
from splitwire_common.errors import RuntimeUnavailableError
from splitwire_common.net import MXNET
from splitwire_common.tensors import Array, Tensors
from splitwire_splitter.calibration.halves import Halves
from splitwire_splitter.calibration.stakes import NEGLIGIBLE_PART, stakes
from splitwire_splitter.calibration.tracing import Traced, gradients, untraced
from splitwire_splitter.evaluation.agreement import label_score

# The check moves the features by this part of one value's usual size, in all.
_CHECK_STEP = 0.1
_CHECK_TOLERANCE = 0.3


class _Executor:
    """The bottom net in MXNet, on the thread that made it."""

    def __init__(self, halves: Halves) -> None:
        self._mx = mx = load_mxnet()
        set_threads(mx, 1)
        net, self._layouts = halves.bottom_net, halves.layouts
        checked = read_graph(net, net.graphs[MXNET], halves.store, functools.partial(arity, mx))
        # The lowering uses BlockGrad only as an operator that does nothing.
        nodes = [
            n.model_copy(update={"op": "_copy"}) if n.op == "BlockGrad" else n for n in checked.symbol.nodes
        ]
        symbol = mx.sym.load_json(checked.symbol.model_copy(update={"nodes": nodes}).to_json())
        self._outputs, variables = checked.outputs, {s.name: name for name, s in checked.inputs.items()}
        self._slots = {
            s.name: mx.nd.zeros(s.static_shape or (1,), dtype=CARRIERS[s.dtype]) for s in net.inputs
        }
        self._results = [mx.nd.zeros_like(self._slots[layout.tensor.name]) for layout in self._layouts]
        arrays = {name: mx.nd.ndarray.array(w, dtype=w.dtype) for name, w in checked.weights.items()}
        arrays |= {variables[name]: slot for name, slot in self._slots.items() if name in variables}
        wanted = {
            variables[layout.tensor.name]: result
            for layout, result in zip(self._layouts, self._results, strict=True)
            if layout.tensor.name in variables
        }
        self._bound = symbol.bind(mx.cpu(), arrays, wanted, dict.fromkeys(wanted, "write"), arrays)

    def forward(self, crossing: Tensors) -> dict[str, Array]:
        for name, slot in self._slots.items():
            slot[:] = crossing[name].reshape(slot.shape)
        results = zip(self._outputs, self._bound.forward(is_train=False), strict=True)
        return {s.name: r.asnumpy().reshape(s.static_shape).astype(s.dtype, copy=False) for s, r in results}

    def backward(self, of_outputs: Tensors) -> list[Array]:
        heads: list[Any] = [self._mx.nd.zeros_like(output) for output in self._bound.outputs]
        for head, spec in zip(heads, self._outputs, strict=True):
            if spec.name in of_outputs:
                head[:] = np.nan_to_num(of_outputs[spec.name], posinf=0, neginf=0).reshape(head.shape)
        self._bound.backward(heads, is_train=False)
        results = zip(self._layouts, self._results, strict=True)
        return [np.nan_to_num(layout.to_map(r.asnumpy()), posinf=0, neginf=0) for layout, r in results]


class Gradients:
    """Raises RuntimeUnavailableError, with the reason, where there are none or they prove wrong."""

    def __init__(self, halves: Halves, samples: Sequence[Tensors]) -> None:
        net = halves.bottom_net
        if MXNET not in net.graphs:
            raise RuntimeUnavailableError(f"MXNet cannot run the bottom net: {net.unsupported[MXNET]}")
        self._halves, self._mx = halves, load_mxnet()
        self._executors: dict[int, _Executor] = {}
        self._binding = threading.Lock()
        # Some operators pass back zeros, or a loss's gradient. A step along the gradient shows that.
        checks = halves.workers.each("Checking gradients", lambda i: self._is_slope(samples[i]), samples)
        verdicts = [verdict for verdict in checks if verdict is not None]
        if 2 * sum(verdicts) <= len(verdicts):
            raise RuntimeUnavailableError("MXNet's gradients do not predict how the outputs change")

    def __call__(self, crossing: Tensors, random: np.random.Generator) -> list[Array]:
        """For each layout, the gradient of a sum of scores and box edges, weighted and with random signs.

        The signs make its outer product, on average, the sum of those of the single terms.
        """
        return self._differentiate(crossing, random)[1]

    def _differentiate(self, crossing: Tensors, random: np.random.Generator) -> tuple[Tensors, list[Array]]:
        """The gradients of the outputs, and those of the feature maps."""
        try:
            with self._binding:
                if (thread := threading.get_ident()) not in self._executors:
                    self._executors[thread] = _Executor(self._halves)
            of_outputs = self._head_gradients(self._executors[thread].forward(crossing), random)
            return of_outputs, self._executors[thread].backward(of_outputs)
        except self._mx.MXNetError as error:
            raise RuntimeUnavailableError(f"MXNet cannot differentiate the net: {reason(error)}") from error

    def _head_gradients(self, outputs: Tensors, random: np.random.Generator) -> dict[str, Array]:
        traced = {name: Traced(array) for name, array in outputs.items() if array.dtype.kind == "f"}
        threshold = label_score(self._halves.spec)
        try:
            with np.errstate(all="ignore"):
                found = self._halves.postprocess.head.decode(
                    cast(Tensors, {**outputs, **traced}), NEGLIGIBLE_PART * threshold
                )
                scores, class_ids = found.scores, found.class_ids
                if class_ids is None:
                    class_ids = scores.argmax(axis=1)
                    scores = scores[np.arange(len(class_ids)), class_ids]
                weights = stakes(untraced(found.boxes_xyxy), untraced(scores), class_ids, threshold)
                signed = [w * random.choice([-1, 1], w.shape) for w in weights]
                results = gradients(zip((scores, found.boxes_xyxy), signed, strict=True), [*traced.values()])
        # A user's head may do anything, and may raise anything when it gets no real array.
        except Exception as error:
            raise RuntimeUnavailableError(f"the head cannot be differentiated: {error}") from error
        return dict(zip(traced, results, strict=True))

    def _is_slope(self, crossing: Tensors) -> bool | None:
        """None for a frame without candidates."""
        of_outputs, maps = self._differentiate(crossing, np.random.default_rng(0))
        if not any(array.any() for array in of_outputs.values()):
            return None
        layouts = self._halves.layouts
        slope = float(np.sqrt(sum(np.square(values, dtype=np.float64).sum() for values in maps)))
        if not slope:
            return False
        step = _CHECK_STEP * min(float(crossing[layout.tensor.name].std()) or 1.0 for layout in layouts)
        sums = []
        for distance in (step, -step):
            moved = {
                layout.tensor.name: crossing[layout.tensor.name]
                + layout.from_map(values * (distance / slope))
                for layout, values in zip(layouts, maps, strict=True)
            }
            outputs = self._halves.outputs({**crossing, **moved})
            sums.append(sum(float(np.vdot(weights, outputs[name])) for name, weights in of_outputs.items()))
        return abs((sums[0] - sums[1]) / (2 * step * slope) - 1) < _CHECK_TOLERANCE
