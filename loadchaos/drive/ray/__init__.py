"""Load workers on a Ray cluster."""
