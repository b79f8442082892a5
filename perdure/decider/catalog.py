"""Publishes the workflow types and their argument schemas in the store, for clients to read."""

from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.shared.definitions import Handler, WorkflowDefinition
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import keys
from perdure.shared.store import Store

BUILT_IN_PREFIX = "perdure."  # of the names of built-in workflow types


def encode_entry(definition: WorkflowDefinition, queues: Sequence[str]) -> bytes:
    entry = {
        "spec": definition.spec,
        "queues": queues,
        "arguments": _build_schema(definition.signature),
        "signals": _build_schemas(definition.signals),
        "queries": _build_schemas(definition.queries),
        "updates": _build_schemas(definition.updates),
    }
    return msgspec.json.encode(entry)


async def publish(store: Store, entries: dict[str, bytes]) -> None:
    """If another decider writes the same type concurrently, either entry is acceptable."""
    stored = await store.catalog(keys.WORKFLOW_TYPES_KEY)
    for name, entry in entries.items():
        if stored.get(name) != entry:
            await store.swap(keys.WORKFLOW_TYPES_KEY, name, stored.get(name), entry)


def _build_schemas(handlers: dict[str, Handler]) -> dict[str, Any]:
    return {name: _build_schema(handler.signature) for name, handler in handlers.items()}


def _build_schema(signature: Signature) -> dict[str, Any] | None:
    try:
        return signature.build_arguments_schema()
    except PayloadError:
        return None  # a type hint cannot be resolved; the first run reports that as it gets stuck
