"""Requests as people bring them: files of bodies, conversations and prompts."""
