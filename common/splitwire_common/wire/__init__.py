"""The gRPC protocol: generated stubs, channel settings, and conversions to and from our types."""
