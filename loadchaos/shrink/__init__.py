"""Replaying a finding, and cutting it down to a minimal reproduction."""
