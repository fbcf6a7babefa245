"""Checks that span the history."""
