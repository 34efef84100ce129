"""The interface of all runtimes, and the one that both ends have."""
