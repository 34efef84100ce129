"""The cloud's side of a split. Internal: the public API is the `splitwire` package."""
