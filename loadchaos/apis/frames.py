"""The former home of a function that is now in errors.py."""

from loadchaos.apis.errors import read_refusal

__all__ = ["read_refusal"]
