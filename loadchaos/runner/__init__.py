"""Rounds, and the wiring of the target, the workers, the history and the judge."""
