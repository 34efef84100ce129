"""The importer for MXNet's symbol JSON and `.params` files. It needs MXNet only for unknown operators."""

from pathlib import Path

import onnx_ir as ir

from splitwire_splitter.importers.imported import ImportedModel, MxnetOriginal
from splitwire_splitter.importers.mxnet.recognise import describe_input, gluoncv_spec
from splitwire_splitter.importers.mxnet.symbol import read_symbol
from splitwire_splitter.importers.mxnet.translation import check_symbol, translate
from splitwire_splitter.importers.mxnet.upgrade import upgrade_symbol
from splitwire_splitter.importers.mxnet.weights import bind_weights, find_weights, not_a_symbol

__all__ = ["import_mxnet"]


def import_mxnet(symbol_path: Path, weights: Path | None) -> ImportedModel:
    """Raises ModelError. Checks that need the input's size, such as of weight shapes, are left to `build`."""
    if symbol_path.suffix.lower() == ".params":
        raise not_a_symbol(symbol_path)
    symbol = upgrade_symbol(read_symbol(symbol_path))
    check_symbol(symbol)
    variable, arrays = bind_weights(symbol, weights or find_weights(symbol_path))
    picture = describe_input(symbol, variable, arrays)

    def build(size: tuple[int, int] | None) -> ir.Model:
        return translate(symbol, picture.value(size), arrays)

    return ImportedModel(
        build,
        spec=gluoncv_spec(symbol),
        input_facts=picture.facts,
        mxnet_original=MxnetOriginal(symbol.to_json(), variable.name, arrays),
    )
