"""What a viewer may request, and the checks of a request's origin."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

READ_METHODS = ("GET", "HEAD")
_READ_ONLY_POST_PATH = re.compile(r"/api/(logout|runs/[^/]+/query)")


def is_read_only(method: str, path: str) -> bool:
    """A route with any other method than GET counts as a change, unless it is listed here."""
    is_listed = method == "POST" and _READ_ONLY_POST_PATH.fullmatch(path) is not None
    return method in READ_METHODS or is_listed


@lru_cache(maxsize=16)
def is_loopback_host(header: str) -> bool:
    """Guards against DNS rebinding, in which a web page points its own name at this machine."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
        return "@" not in header and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


def is_cross_site(headers: Headers) -> bool:
    # Sec-Fetch-Site survives a proxy that rewrites Host, but is sent only to HTTPS and loopback.
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
