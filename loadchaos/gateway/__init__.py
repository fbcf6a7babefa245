"""Testing a gateway: its cases, the scripted upstream behind it, and the checks of both its sides."""
