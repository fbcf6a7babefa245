"""Load a profile, validate it, and explain its mistakes."""
