"""Parses server URLs. No error message includes a URL, which may contain a password."""

import re
from urllib.parse import SplitResult, urlsplit

from perdure.shared.errors import SettingsError

REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel")
POSTGRES_SCHEMES = ("postgresql", "postgres")

type Address = tuple[str, int]


def parse_scheme(url: str) -> str | None:
    """Returns the scheme in lower case, or None if `url` does not start with `scheme://`."""
    match = re.match(r"([a-z][a-z0-9+.-]*)://", url, re.IGNORECASE)
    return match[1].lower() if match else None


def remove_secrets(url: str) -> str:
    """Returns `url` without its credentials and its options, which may include a password."""
    return re.sub(r"(?<=://).*@|[?#].*", "", url, flags=re.DOTALL)


def build_malformed_url_error(setting: str) -> SettingsError:
    return SettingsError(
        f"{setting} is malformed; expected scheme://user:password@host:port, and percent-encode "
        "any of / ? # @ [ ] % in the password"
    )


def split_url(setting: str, url: str) -> SplitResult:
    # `urlsplit` rejects a host list that contains an IPv6 address, so it gets a placeholder host.
    match = re.fullmatch(r"([^/]*//)([^/?#]*)(.*)", url.strip())
    if match is None:
        raise build_malformed_url_error(setting)
    try:
        parts = urlsplit(f"{match[1]}host{match[3]}")._replace(netloc=match[2])
    except ValueError:
        raise build_malformed_url_error(setting) from None
    # After an unescaped / ? or #, the start of a password would be parsed as the host or port.
    if "@" in parts.path + parts.query + parts.fragment:
        raise build_malformed_url_error(setting)
    return parts


def parse_addresses(setting: str, parts: SplitResult, default_port: int) -> list[Address]:
    """Returns the address of each host in the URL's comma-separated list."""
    try:
        hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
        addresses = [(host.hostname or "", host.port or default_port) for host in hosts]
    except ValueError:
        raise build_malformed_url_error(setting) from None
    if not all(host for host, _ in addresses):
        raise build_malformed_url_error(setting)
    return addresses
