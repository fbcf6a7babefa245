"""The former home of a constant that is now in known.py."""

from loadchaos.plan.known import FORCING_BIAS

__all__ = ["FORCING_BIAS"]
