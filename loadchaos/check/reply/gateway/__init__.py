"""Checks of one exchange through a gateway, whose both sides are known."""
