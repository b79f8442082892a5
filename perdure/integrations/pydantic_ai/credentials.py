"""Keeps credentials out of the history: out of activity payloads, and out of error messages."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_ai._request_settings import credential_header_names
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import MCPServerTool

MIN_SECRET_LENGTH = 8  # A shorter value, such as "none", is a placeholder and may be a word.
_REFERENCE_KEY = "credential_index"
# These hold the user's and the model's data, which is never rewritten.
_DATA_KEYS = frozenset(
    {
        "messages",
        "prompt",
        "tool_def",
        "tool_args",
        "response",
        "event",
        "metadata",
        "function_tools",
    }
)


def list_leaf_models(model: Model) -> list[Model]:
    if isinstance(model, FallbackModel):
        return [leaf for member in model.models for leaf in list_leaf_models(member)]
    return list_leaf_models(model.wrapped) if isinstance(model, WrapperModel) else [model]


def _iter_credential_slots(data: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the dict and the key of each credential in JSON model settings and native tools."""
    if isinstance(data, list):
        for member in data:
            yield from _iter_credential_slots(member)
    elif isinstance(data, dict):
        is_mcp_server = data.get("kind") == MCPServerTool.kind
        if is_mcp_server and data.get("authorization_token"):
            yield data, "authorization_token"
        if isinstance(headers := data.get("headers" if is_mcp_server else "extra_headers"), dict):
            for name in credential_header_names({"extra_headers": headers}):
                yield headers, name
        for key in data.keys() - _DATA_KEYS:
            yield from _iter_credential_slots(data[key])


def list_configured_credentials(agent: AbstractAgent[Any, Any], models: list[Model]) -> list[str]:
    """Returns those that every process has, because they are part of the agent's definition."""
    capability = agent.root_capability
    tools = [vars(t) for t in capability.get_native_tools() if isinstance(t, MCPServerTool)]
    settings = [getattr(agent, "model_settings", None), capability.get_model_settings()]
    sources = [*settings, *(model.settings for model in models), *tools]
    return [holder[key] for holder, key in _iter_credential_slots(sources)]


def replace_credentials(data: Any, list_credentials: Callable[[], list[str]]) -> None:
    """Replaces each credential in `data` with its index in the configured ones."""
    for holder, key in _iter_credential_slots(data):
        if holder[key] not in (credentials := list_credentials()):
            raise UserError(
                f"the credential {key!r} was set for one run, so it would be stored in the "
                "history; set it on the agent or its model, or return it from a capability's "
                "resolve_model_settings, which runs on the worker"
            )
        holder[key] = {_REFERENCE_KEY: credentials.index(holder[key])}


def restore_credentials(data: Any, list_credentials: Callable[[], list[str]]) -> None:
    for holder, key in _iter_credential_slots(data):
        holder[key] = list_credentials()[holder[key][_REFERENCE_KEY]]


def list_request_secrets(model: Model, settings: Any) -> list[str]:
    clients = [getattr(leaf, "client", None) for leaf in list_leaf_models(model)]
    keys = [getattr(client, name, None) for client in clients for name in ("api_key", "auth_token")]
    keys += [holder[key] for holder, key in _iter_credential_slots(settings)]
    return [key for key in keys if isinstance(key, str)]


def build_redactor(secrets: list[str]) -> Callable[[str], str]:
    """Returns a function that masks `secrets` and the API keys of the environment."""
    secrets = secrets + [value for name, value in os.environ.items() if name.endswith("_API_KEY")]
    tokens = {secret.strip().rpartition(" ")[2] for secret in secrets}  # without "Bearer"

    def redact(text: str) -> str:
        for token in sorted(tokens, key=len, reverse=True):
            if len(token) >= MIN_SECRET_LENGTH:
                text = text.replace(token, "[redacted]")
        return text

    return redact
