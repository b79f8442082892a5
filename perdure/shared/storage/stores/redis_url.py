"""Parses PERDURE_REDIS_URL, whose forms docs/durability.md lists."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import Struct

from perdure.shared.config.urls import Address, parse_addresses, split_url
from perdure.shared.errors import SettingsError

SETTING = "PERDURE_REDIS_URL"
SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel")


class _Options(Struct, forbid_unknown_fields=True):
    wait_replicas: int | None = None
    durability: Literal["sync"] | None = None
    socket_timeout: float = 5.0
    sentinel_username: str | None = None
    sentinel_password: str | None = None
    ssl_ca_certs: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_cert_reqs: str = "required"
    ssl_check_hostname: bool = True


@dataclass(frozen=True)
class RedisUrl:
    seeds: list[Address]
    service: str | None  # the master's name, if the seeds are Sentinels
    wait_replicas: int | None
    confirms_durability: bool  # of the settings that the server does not reveal
    timeout_s: float
    tls: dict[str, Any] | None
    credentials: dict[str, Any] = field(repr=False)
    sentinel_credentials: dict[str, Any] = field(repr=False)


def parse_redis_url(url: str) -> RedisUrl:
    parts = split_url(SETTING, url)
    if parts.scheme not in SCHEMES:
        raise SettingsError(f"{SETTING} must start with one of {'://, '.join(SCHEMES)}://")
    options = _parse_options(parts.query)
    service, db = None, parts.path.strip("/")
    if parts.scheme.endswith("+sentinel"):
        service, _, db = db.partition("/")
        if not service:
            raise SettingsError(f"{SETTING} lacks the master name: {parts.scheme}://HOSTS/NAME")
    if db and not db.isdecimal():
        raise SettingsError(f"the database in {SETTING} must be a number")
    values = msgspec.structs.asdict(options)
    tls = {name: value for name, value in values.items() if name.startswith("ssl_")}
    uses_tls = parts.scheme.startswith("rediss")
    if not uses_tls and (options.ssl_ca_certs or options.ssl_certfile):
        raise SettingsError(f"{SETTING} names a certificate, so it must start with rediss")
    return RedisUrl(
        seeds=parse_addresses(SETTING, parts, 26379 if service else 6379),
        service=service and unquote(service),
        wait_replicas=options.wait_replicas,
        confirms_durability=options.durability is not None,
        timeout_s=options.socket_timeout,
        tls=tls if uses_tls else None,
        credentials={
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or None,
            "db": int(db or 0),
        },
        sentinel_credentials={
            "username": options.sentinel_username,
            "password": options.sentinel_password,
        },
    )


def _parse_options(query: str) -> _Options:
    values = dict(parse_qsl(query))
    if not values.keys() <= set(_Options.__struct_fields__):
        names = ", ".join(_Options.__struct_fields__)
        raise SettingsError(f"{SETTING} has an unknown option; the options are {names}")
    try:
        options = msgspec.convert(values, _Options, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{SETTING} has an invalid option: {error}") from None
    if (options.wait_replicas or 0) < 0 or not options.socket_timeout > 0:
        raise SettingsError(f"{SETTING} requires wait_replicas >= 0 and socket_timeout > 0")
    return options
