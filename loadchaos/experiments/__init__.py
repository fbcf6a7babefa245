"""Experiments act on the server and append what they saw to the history. None of them decides blame."""
