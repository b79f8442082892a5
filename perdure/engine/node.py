"""`perdure.run_node`: any set of roles in the calling process, on the services."""

import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from perdure.engine.backends import translate_connection_errors
from perdure.engine.keywords import reject_keywords, resolve_node_settings
from perdure.shared.config.settings import ROLE_NAMES, Settings
from perdure.shared.hash_seed import load_hash_seed
from perdure.shared.protocol.value_types import DEFAULT_QUEUE
from perdure.starter import Client

logger = logging.getLogger("perdure")


def run_node(
    *app: object,
    roles: Sequence[str] = ROLE_NAMES,
    settings: Settings | None = None,
    queues: Sequence[str] = (DEFAULT_QUEUE,),
    concurrency: int | None = None,
    **given: Any,
) -> contextlib.AbstractAsyncContextManager[Client]:
    """Runs `roles` in this process. Messages among them and the client bypass the broker."""
    from perdure.engine.roles import SERVICE_DRAIN_S, run_node_roles  # a client does not need it
    from perdure.shared.definitions.app import App

    role_names = (roles,) if isinstance(roles, str) else tuple(roles)
    if not role_names or any(name not in ROLE_NAMES for name in role_names):
        raise ValueError(f"roles must be one or more of {ROLE_NAMES}, got {roles!r}")
    if "worker" not in role_names:
        keywords = {"concurrency": concurrency}
        reject_keywords(keywords, keywords, "roles does not include 'worker'")
    resolved, loaded_app = resolve_node_settings(settings, given, role_names), App(*app)

    @contextlib.asynccontextmanager
    async def run_roles() -> AsyncIterator[Client]:
        if "decider" in role_names:
            await _check_hash_seed(resolved)
        async with run_node_roles(
            resolved,
            loaded_app,
            roles=role_names,
            queues=queues,
            concurrency=concurrency,
            drain_timeout_s=SERVICE_DRAIN_S,
        ) as client:
            yield client

    return run_roles()


async def _check_hash_seed(settings: Settings) -> None:
    """A library cannot restart its program. A namespace without a seed takes this process's."""
    variable = "" if sys.flags.ignore_environment else os.environ.get("PYTHONHASHSEED", "")
    own_seed = variable if variable.isdecimal() else None
    with translate_connection_errors():
        seed = await load_hash_seed(settings, own_seed)
    if seed is None or seed != own_seed:
        logger.warning(
            "this process lacks the hash seed of namespace %s, so a workflow may iterate over a "
            "set in another order than its replays; start it with "
            "PYTHONHASHSEED=$(perdure hash-seed)",
            settings.namespace,
        )
