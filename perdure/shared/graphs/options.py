"""Converts activity call options to and from JSON, with their Python names and in seconds."""

from collections.abc import Container, Iterable
from typing import Any

from msgspec.structs import replace

from perdure.shared.definitions import Limit, Retry
from perdure.shared.definitions.activities import TIMEOUT_OPTIONS, apply_options
from perdure.shared.protocol.value_types import ActivitySpec


def encode_json_options(
    spec: ActivitySpec, explicit_names: Container[str], *, baselines: Iterable[ActivitySpec]
) -> dict[str, Any]:
    """Returns the options in `explicit_names`, and those that differ from any of `baselines`."""
    defaults = [_encode_all_options(baseline) for baseline in baselines]
    return {
        name: value
        for name, value in _encode_all_options(spec).items()
        if name in explicit_names or any(value != options[name] for options in defaults)
    }


def _encode_all_options(spec: ActivitySpec) -> dict[str, Any]:
    retry, limit = spec.retry, spec.limit
    durations = {name: getattr(spec, f"{name}_ms") for name in (*TIMEOUT_OPTIONS, "delay")}
    return {
        "queue": spec.queue,
        "priority": spec.priority,
        **{name: None if ms is None else ms / 1000 for name, ms in durations.items()},
        "retry": {
            "attempts": retry.attempts,
            "initial": retry.initial_ms / 1000,
            "backoff": retry.backoff,
            "maximum": retry.maximum_ms / 1000,
            "never": list(retry.never),
        },
        "limit": limit
        and {
            "key": limit.key,
            "concurrency": limit.concurrency,
            "rate": limit.rate,
            "per": limit.per_ms / 1000,
        },
    }


def apply_json_options(spec: ActivitySpec, data: dict[str, Any]) -> ActivitySpec:
    """Raises TypeError or ValueError, as the same options would in Python."""
    options: Any = dict(data)
    never = None
    if isinstance(data.get("limit"), dict):
        options["limit"] = Limit(**data["limit"])
    if isinstance(data.get("retry"), dict):
        retry = dict(data["retry"])
        never = retry.pop("never", [])
        if type(never) is not list or not all(type(name) is str and "." in name for name in never):
            raise TypeError(f"never must be a list such as ['builtins.KeyError'], got {never!r}")
        options["retry"] = Retry(**retry)
    spec = apply_options(spec, options)
    return replace(spec, retry=replace(spec.retry, never=tuple(never))) if never else spec
