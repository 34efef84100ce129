"""Optional dependencies: loaded on first use, and named by their extra when they are missing."""

import importlib
from types import ModuleType

from splitwire_common.errors import MissingExtraError


def missing_extra(module: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{module} is not installed. It comes with splitwire's '{extra}' extra: "
        f'run pip install ".[{extra}]" in a checkout, or ".[all]" for everything.'
    )


def require(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error
