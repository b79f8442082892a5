"""Settings, from arguments first and then from `PERDURE_*` environment variables."""

import os
import socket
from datetime import timedelta
from typing import Any, Self, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from perdure.shared.config.durations import parse_duration
from perdure.shared.config.urls import REDIS_SCHEMES, parse_scheme
from perdure.shared.errors import SettingsError
from perdure.shared.protocol.limits import MAX_PAYLOAD_BYTES, check_name

_TYPE_DESCRIPTIONS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    timedelta: "a duration such as 90s, 15m, 1h30m or 7d",
}

ROLE_NAMES = ("coordinator", "decider", "worker")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    redis_url: str | None = None
    amqp_url: str | None = None
    store_url: str | None = None  # another store, in place of `redis_url`
    namespace: str = "default"
    db: str = "perdure.db"
    token: str | None = None
    name: str = msgspec.field(default_factory=socket.gethostname)  # its identity in histories
    build_id: str | None = None  # by default, a hash of the app's source
    shards: int = 16  # used once, when the namespace is created
    accept_data_loss: bool = False
    payload_limit: int = MAX_PAYLOAD_BYTES
    codec: str | None = None  # "module:name" of a payload codec
    blob_url: str | None = None
    archive_url: str | None = None
    archive_after: timedelta = timedelta(days=1)  # measured from the run's close time
    delete_after: timedelta | None = None
    delete_if: str | None = None  # "module:name" of a predicate on a closed run's RunInfo
    log_format: str = "text"  # or "json"
    log_level: str | None = None
    telemetry_host: str = "127.0.0.1"
    telemetry_port: int | None = None  # probes and metrics are served only if this is set
    swf_keys: str | None = None  # "ID:SECRET,..." with which SWF requests must be signed
    tokens: str | None = None  # "NAME:ROLE:SECRET,..." for the console, in addition to `token`

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        values = {
            name: value
            for name in cls.__struct_fields__
            if (value := os.environ.get(f"PERDURE_{name.upper()}", "").strip())
        }
        values.update({name: value for name, value in overrides.items() if value is not None})
        hints = {field.name: field.type for field in msgspec.structs.fields(cls)}
        if unknown := values.keys() - hints.keys():
            raise SettingsError(f"{min(unknown)!r} is not a setting; expected {', '.join(hints)}")
        return cls(**{name: _parse_setting(name, values[name], hints[name]) for name in values})

    def __post_init__(self) -> None:
        check_name("PERDURE_NAMESPACE", self.namespace)
        check_name("PERDURE_NAME", self.name)
        if self.build_id is not None:
            check_name("PERDURE_BUILD_ID", self.build_id)
        if not 1 <= self.shards <= 4096:
            raise SettingsError(f"PERDURE_SHARDS must be from 1 to 4096, got {self.shards}")
        if self.redis_url and self.store_url:
            raise SettingsError("PERDURE_REDIS_URL and PERDURE_STORE_URL are both set; set one")
        if parse_scheme(self.store_url or "") in REDIS_SCHEMES:
            force_setattr(self, "redis_url", self.store_url)
            force_setattr(self, "store_url", None)
        if self.uses_services != bool(self.amqp_url):
            store_settings = "PERDURE_REDIS_URL (or PERDURE_STORE_URL)"
            missing = "PERDURE_AMQP_URL" if self.uses_services else store_settings
            raise SettingsError(f"{missing} is not set; the services need both URLs")

    @property
    def uses_services(self) -> bool:
        return bool(self.redis_url or self.store_url)

    def __repr__(self) -> str:
        return f"Settings(namespace={self.namespace!r})"  # other fields may contain passwords


def _parse_setting(name: str, value: object, hint: Any) -> Any:
    value_type = (get_args(hint) or (hint,))[0]  # the X of `X | None`
    try:
        if value_type is timedelta and isinstance(value, str):
            return parse_duration(value)
        return msgspec.convert(value, value_type, strict=False)
    except ValueError, msgspec.ValidationError:
        # The message omits the value, which may contain a password.
        expected = _TYPE_DESCRIPTIONS[value_type]
        raise SettingsError(f"PERDURE_{name.upper()} ({name}) must be {expected}") from None
