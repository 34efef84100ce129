"""Codecs: from the top net's outputs to named parts on the wire, and on to the bottom net's inputs."""

from collections.abc import Mapping

from splitwire_common.codecs.int8 import Int8Coder
from splitwire_common.codecs.lossless import LosslessCoder
from splitwire_common.errors import BundleError
from splitwire_common.manifest import Manifest, Route
from splitwire_common.tensors import Array, Tensors, check_names


class Codec:
    """A route's codec, for one frame at a time. It keeps no state, so any thread may use it."""

    def __init__(self, manifest: Manifest, route: Route) -> None:
        self._coders = {
            tensor.name: Int8Coder(tensor, route.quantised[tensor.name])
            if tensor.name in route.quantised
            else LosslessCoder(tensor)
            for tensor in manifest.cuts[route.cut].bottom.inputs
        }
        needed = {output for coder in self._coders.values() for output in coder.top_outputs}
        if needed != set(route.top.outputs):
            raise BundleError(
                f"the halves of route {route.name!r} do not fit: the bottom net needs "
                f"{', '.join(sorted(map(str, needed)))}, and the top net gives "
                f"{', '.join(sorted(map(str, route.top.outputs)))}"
            )

    def encode(self, top_outputs: Tensors) -> dict[str, bytes]:
        """Raises TensorError for NaN or infinity."""
        return {name: coder.encode(top_outputs) for name, coder in self._coders.items()}

    def decode(self, parts: Mapping[str, bytes]) -> dict[str, Array]:
        """Raises TensorError for parts that are missing, unknown, damaged or not finite."""
        check_names(parts, self._coders)
        return {name: coder.decode(parts[name]) for name, coder in self._coders.items()}
