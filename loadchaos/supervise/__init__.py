"""Rounds, workers, probes and the server's process, on trio."""
