"""Builds settings from a constructor's keywords, and rejects those that would have no effect."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError

SERVICE_SETTINGS = ("redis_url", "store_url", "amqp_url", "accept_data_loss")
RETENTION_SETTINGS = ("archive_after", "delete_after", "delete_if")
COORDINATOR_SETTINGS = ("shards", "accept_data_loss", *RETENTION_SETTINGS)
COMMAND_SETTINGS = (
    "token",
    "tokens",
    "swf_keys",
    "telemetry_host",
    "telemetry_port",
    "log_format",
    "log_level",
)


def resolve_client_settings(settings: Settings | None, keywords: dict[str, Any]) -> Settings:
    settings = _resolve_settings(settings, keywords)
    reject_keywords(keywords, COORDINATOR_SETTINGS, "only a coordinator reads it")
    if settings.uses_services:
        reject_keywords(keywords, ["db"], "the services' URLs are set, and take precedence")
    return settings


def resolve_embedded_settings(settings: Settings | None, keywords: dict[str, Any]) -> Settings:
    """Ignores the services' URLs in the environment, which other processes of the host may need."""
    reason = "the embedded engine always uses the file db; use connect() for the services"
    reject_keywords(keywords, SERVICE_SETTINGS, reason)
    reject_keywords(keywords, ["shards"], "an embedded file has one shard")
    resolved = _resolve_settings(settings, keywords, redis_url="", store_url="", amqp_url="")
    if settings and settings.amqp_url not in (None, "", os.getenv("PERDURE_AMQP_URL", "").strip()):
        raise SettingsError(f"the services' URLs have no effect here: {reason}")
    if not resolved.archive_url:
        reject_keywords(keywords, ["archive_after"], "archive_url is not set")
    return resolved


def resolve_node_settings(
    settings: Settings | None, keywords: dict[str, Any], roles: Collection[str]
) -> Settings:
    reject_keywords(keywords, ["db"], "a node runs on the services; use embedded() for a file")
    resolved = _resolve_settings(settings, keywords)
    if not resolved.uses_services:
        raise SettingsError(
            "run_node needs redis_url or store_url, and amqp_url; embedded() runs without servers"
        )
    if "coordinator" not in roles:
        reject_keywords(keywords, COORDINATOR_SETTINGS, "roles does not include 'coordinator'")
    if not resolved.archive_url:
        reject_keywords(keywords, ["archive_after"], "archive_url is not set")
    return resolved


def reject_keywords(keywords: dict[str, Any], names: Iterable[str], reason: str) -> None:
    for name in names:
        if keywords.get(name) not in (None, ""):
            raise SettingsError(f"the keyword {name} has no effect here: {reason}")


def _resolve_settings(
    settings: Settings | None, keywords: dict[str, Any], **fixed: str
) -> Settings:
    """Uses `settings`, or else `keywords` over the environment. `fixed` overrides either."""
    reject_keywords(keywords, COMMAND_SETTINGS, "only the perdure command reads it")
    if settings is None:
        paths = {
            name: str(path) for name, path in keywords.items() if isinstance(path, os.PathLike)
        }
        return Settings.load(**keywords | paths | fixed)
    if not isinstance(settings, Settings):
        actual = f"a positional {type(settings).__name__}"  # the value may contain a password
        raise TypeError(f"settings are keywords, such as redis_url= or db=, got {actual}")
    if keywords:
        raise TypeError(f"pass either settings or {', '.join(keywords)}, not both")
    return replace(settings, **fixed)
