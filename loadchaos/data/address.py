"""The many ways to write a server's URL, reduced to one."""

import re
from base64 import b64encode
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from msgspec import Struct

USUAL_API_PATH = "/v1"
_ENDPOINTS = "/chat/completions|/completions|/messages|/responses|/embeddings|/models"
_HOST = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f.]*:[0-9a-f:.]+(%\w+)?")
"""A name that the resolver takes, or an IPv6 address."""


class Address(Struct, frozen=True):
    root: str
    """Scheme, host, port and path prefix, without credentials."""
    query: str = ""
    authorization: str = ""
    """The Basic header for credentials written in the URL."""
    api_path: str = USUAL_API_PATH

    def path(self, usual: str) -> str:
        """This server's form of a usual path, such as /v1/models or /health."""
        is_api = usual.startswith(f"{USUAL_API_PATH}/")
        return self.api_path + usual.removeprefix(USUAL_API_PATH) if is_api else usual

    def url(self, path: str) -> str:
        return self.root + self.path(path) + (f"?{self.query}" if self.query else "")

    @property
    def is_loopback(self) -> bool:
        """Whether it names the machine that it is used on."""
        host = urlsplit(self.root).hostname or ""
        try:
            return ip_address(host).is_loopback or ip_address(host).is_unspecified
        except ValueError:
            return host.rstrip(".").rpartition(".")[2] == "localhost"


def parse_address(url: str, api_path: str = USUAL_API_PATH) -> Address:
    """Raises ValueError with the reason, which never repeats the URL: it may hold a secret."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url.partition("?")[0] else f"http://{url}")
        _ = parts.port
    except ValueError:
        raise ValueError("the port must be a number up to 65535, and an IPv6 address needs [brackets]") from None
    if parts.scheme not in ("http", "https"):
        raise ValueError("the scheme must be http or https")
    if not _HOST.fullmatch(parts.hostname or "") or re.search(r"[\s\x00-\x1f]", url):
        raise ValueError("it needs a host and no spaces, as in http://127.0.0.1:8000")
    credentials, _, host = parts.netloc.rpartition("@")
    user, _, password = credentials.partition(":")
    basic = "Basic " + b64encode(unquote(f"{user}:{password}").encode()).decode() if credentials else ""
    api_path = f"/{api_path.strip().strip('/')}".rstrip("/")
    prefix = re.sub(rf"({re.escape(api_path)}({_ENDPOINTS})?)?/*$", "", parts.path, count=1)
    return Address(f"{parts.scheme}://{host}{prefix}", parts.query, basic, api_path)
