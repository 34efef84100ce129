"""Fits the `fitted` codec to a model, on unlabelled frames. docs/codec.md gives the method."""
