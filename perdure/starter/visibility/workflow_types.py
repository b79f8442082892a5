"""A cache of the workflow types that deciders have registered in the store's catalog."""

import asyncio
import math
from typing import Any

import msgspec

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import UnknownWorkflow
from perdure.shared.payloads.schema import check_arguments
from perdure.shared.protocol import keys
from perdure.shared.protocol.value_types import Payload, RunSpec
from perdure.shared.store import Store
from perdure.starter.rpc.rpc_client import NO_COORDINATOR, RpcClient

BUILT_IN_PREFIX = "perdure."
TYPE_WAIT_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.1
CACHE_TTL_S = 2.0
MAX_LISTED_NAMES = 30


class WorkflowTypeInfo(msgspec.Struct):
    arguments: dict[str, Any] | None = None  # a JSON schema
    spec: RunSpec | None = None


_decode_entry = msgspec.json.Decoder(WorkflowTypeInfo).decode


class WorkflowTypeCatalog:
    def __init__(self, store: Store, rpc_client: RpcClient) -> None:
        self.wait_timeout_s = TYPE_WAIT_TIMEOUT_S
        self.entries: dict[str, WorkflowTypeInfo] = {}
        self._store = store
        self._rpc_client = rpc_client
        self._load_lock = asyncio.Lock()
        self._loaded_s = -math.inf

    async def reload_entries(self) -> None:
        """Concurrent callers share one read."""
        loop = asyncio.get_running_loop()
        requested_s = loop.time()
        async with self._load_lock:
            if self._loaded_s <= requested_s:
                started_s = loop.time()
                catalog = await self._store.catalog(keys.WORKFLOW_TYPES_KEY)
                self.entries = {name: _decode_entry(entry) for name, entry in catalog.items()}
                self._loaded_s = started_s

    def list_names(self) -> list[str]:
        return sorted(name for name in self.entries if not name.startswith(BUILT_IN_PREFIX))

    async def wait_for_type(self, name: str) -> None:
        await retry_with_backoff(
            lambda: self._require_type(name),
            UnknownWorkflow,
            initial_delay_s=POLL_INTERVAL_S,
            max_delay_s=POLL_INTERVAL_S,
            timeout_s=self.wait_timeout_s,
        )

    @property
    def is_fresh(self) -> bool:
        """Whether the cached schemas and defaults, which a deploy can change, are recent enough."""
        return asyncio.get_running_loop().time() - self._loaded_s < CACHE_TTL_S

    def resolve_spec(self, name: str, arguments: Payload) -> RunSpec:
        """Returns a known type's default spec. Raises `PayloadError` for invalid `arguments`."""
        entry = self.entries[name]
        if entry.arguments is not None:
            check_arguments(name, entry.arguments, arguments)
        return entry.spec or RunSpec(name)

    async def _require_type(self, name: str) -> None:
        if name not in self.entries:
            await self.reload_entries()
        if name in self.entries:
            return
        if names := self.list_names():
            hint = f"the known types are {', '.join(names[:MAX_LISTED_NAMES])}"
            if len(names) > MAX_LISTED_NAMES:
                hint += f" and {len(names) - MAX_LISTED_NAMES} more"
        else:
            hint = "no decider has registered any; run `perdure decider APP` or `perdure dev APP`"
            if self._rpc_client.last_heartbeat_s is None:
                hint += f". Also, {NO_COORDINATOR}"
        raise UnknownWorkflow(f"there is no workflow type {name!r}: {hint}")
