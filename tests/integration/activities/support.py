import asyncio
from typing import Any

from perdure import ActivityError, Limit, Retry, activity, workflow
from tests.support.polling import wait_until

FAST_RETRY = Retry(attempts=3, initial=0.01)


def build_caller(call, *arguments):
    """Builds a workflow that makes one call and returns its result or its error's fields."""

    @workflow.define
    async def caller() -> Any:
        try:
            return await call(*arguments)
        except ActivityError as error:
            return {"type": error.type, "message": error.message, "traceback": error.traceback}

    return caller


@workflow.define
async def fan_out(name: str, labels: list[Any], options: dict[str, Any]) -> list[Any]:
    if "limit" in options:
        options = options | {"limit": Limit(**options["limit"])}
    return await asyncio.gather(*map(activity.named(name, **options), labels))


async def wait_for_activity(handle, **expected):
    """Waits for an open activity whose fields have the `expected` values."""

    def is_match(state):
        return all(getattr(state, name) == value for name, value in expected.items())

    async def find_activity():
        return next(filter(is_match, (await handle.describe()).activities), None)

    return await wait_until(find_activity)


async def list_event_types(handle):
    return [event.type for event in await handle.history()]
