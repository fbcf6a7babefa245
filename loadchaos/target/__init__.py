"""The server under test: its process, health, metrics and log."""
