"""`perdure.embedded`, and its warning about tasks that no worker or decider can run."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from perdure.engine.keywords import resolve_embedded_settings
from perdure.shared.config.settings import Settings
from perdure.shared.errors import PerdureError
from perdure.shared.protocol.value_types import DEFAULT_QUEUE
from perdure.starter import Client

logger = logging.getLogger("perdure")

WORKER_CHECK_INTERVAL_S = 2.5


def embedded(
    *app: object,
    settings: Settings | None = None,
    queues: Sequence[str] = (DEFAULT_QUEUE,),
    concurrency: int | None = None,
    **given: Any,
) -> contextlib.AbstractAsyncContextManager[Client]:
    """Runs every role in this process on one file, or joins the engine that already has it."""
    from perdure.engine import roles  # slow to import, and a client does not need it
    from perdure.shared.definitions.app import App
    from perdure.shared.definitions.redefinitions import RedefinitionCheck

    settings = resolve_embedded_settings(settings, given)
    loaded_app = App(*app)
    redefinitions = RedefinitionCheck(loaded_app)
    engine = roles.run_all_roles(settings, loaded_app, queues=queues, concurrency=concurrency)

    @contextlib.asynccontextmanager
    async def run_engine() -> AsyncIterator[Client]:
        async with engine as client, roles.run_in_background(_warn_of_missing_workers(client)):
            client.starter.check_workflow = redefinitions.check_start
            with redefinitions.join_engines((os.path.realpath(settings.db), settings.namespace)):
                yield client

    return run_engine()


async def _warn_of_missing_workers(client: Client) -> None:
    """In a single process, the usual cause is a definition that was not passed to `embedded`."""
    check_counts: dict[tuple[str, str, str], int] = {}  # consecutive checks without a worker
    while True:
        await asyncio.sleep(WORKER_CHECK_INTERVAL_S)
        with contextlib.suppress(PerdureError):  # an outage is reported by the calls it affects
            check_counts = {
                (route := (row.kind, row.name, row.queue)): check_counts.get(route, 0) + 1
                for row in await client.queues()
                if row.waiting and not row.workers and row.domain is None
            }
            for (task_kind, name, queue), check_count in check_counts.items():
                if check_count == 2:  # at the first check, another process may still be starting
                    logger.warning(
                        "nothing serves the %s %r on queue %r; "
                        "pass its definition to embedded(), and its queue in queues=",
                        "activity" if task_kind == "activity" else "workflow",
                        name,
                        queue,
                    )
