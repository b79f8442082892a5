"""The API for writing workflows. For concurrency and timers, workflow code uses asyncio."""

from perdure.decider.api.children import Handle, handle, run_child, start_child
from perdure.decider.api.conditions import handlers_finished, wait_until
from perdure.decider.api.context import (
    add_tags,
    continue_as_new,
    info,
    logger,
    now,
    patched,
    random,
    remove_tags,
    set_attributes,
    set_tags,
    uuid,
    write_stream,
)
from perdure.decider.api.saga import Saga
from perdure.decider.replay.logs import is_replaying
from perdure.decider.replay.run_info import Info
from perdure.shared.definitions import define_workflow as define
from perdure.shared.definitions import query, signal, update

__all__ = [
    "Handle",
    "Info",
    "Saga",
    "add_tags",
    "continue_as_new",
    "define",
    "handle",
    "handlers_finished",
    "info",
    "is_replaying",
    "logger",
    "now",
    "patched",
    "query",
    "random",
    "remove_tags",
    "run_child",
    "set_attributes",
    "set_tags",
    "signal",
    "start_child",
    "update",
    "uuid",
    "wait_until",
    "write_stream",
]
