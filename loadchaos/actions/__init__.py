"""Doing things to the server while the load runs, and undoing them."""
