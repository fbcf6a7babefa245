"""Anthropic's Messages API, as a layer over chat."""
