"""Exchanges and observations, judged into symptoms and findings. No I/O."""
