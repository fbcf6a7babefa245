"""What the baseline's trials show of the server's features."""

from loadchaos.check.server.state import ServerCheck


class Features(ServerCheck):
    pass
