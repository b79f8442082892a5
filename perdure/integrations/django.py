"""Gives each attempt of an activity the database connection handling of a Django request."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, reset_queries

from perdure.interceptors import ActivityCall, Interceptor, Proceed


class DjangoInterceptor(Interceptor):
    """Closes connections that are broken or older than `CONN_MAX_AGE`, around each attempt."""

    async def intercept_activity(self, call: ActivityCall, proceed: Proceed[ActivityCall]) -> Any:
        if not iscoroutinefunction(call.function):
            return await proceed(replace(call, function=partial(_call_function, call.function)))
        # As under ASGI, the attempt's queries get a thread of their own instead of a shared one.
        async with ThreadSensitiveContext():
            try:
                return await proceed(call)
            finally:
                await sync_to_async(close_old_connections)()


def _call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs in the activity's thread, which owns its connections."""
    reset_queries()
    close_old_connections()
    try:
        return function(*args, **kwargs)
    finally:
        close_old_connections()
