"""The supervisor's side of the worker processes."""
