"""Offline work on models. Internal: the public API is the `splitwire` package."""
