"""Checks of one exchange."""
