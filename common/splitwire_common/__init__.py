"""What both ends of a split need. Internal: the public API is the `splitwire` package."""

import os

# These libraries read their switches once, while they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
