"""Each limit that the docs state, from both sides. The numbers are written out, as the docs have them."""

from tests.cloud.conftest import gate, serve

__all__ = ["gate", "serve"]
