"""What both ends of a split need. Internal: the public API is the `splitwire` package."""

import os

# These libraries read their switches once, while they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# gRPC's fork handlers can abort a child of a connected process, even one that never uses gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
