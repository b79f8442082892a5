"""Runs activities that query through Django, and prints how many connections stay open."""

import asyncio
import sys

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection
from django.db.backends.signals import connection_created

from perdure import activity, testing, workflow
from perdure.integrations.django import DjangoInterceptor

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}})
django.setup()

interceptor = DjangoInterceptor()
wrappers = set()
connection_created.connect(lambda connection, **_: wrappers.add(connection), weak=False)


def count_open_connections() -> int:
    return sum(wrapper.connection is not None for wrapper in list(wrappers))


@activity.define
def query() -> int:
    """Returns how many connections were open before."""
    open_count = count_open_connections()
    with connection.cursor() as cursor:
        cursor.execute("select 1")
    return open_count


@activity.define
async def query_async() -> int:
    return await sync_to_async(query.function)()


query_in_process = activity.define(name="query_in_process", process=True)(query.function)


@workflow.define
async def query_all() -> int:
    await asyncio.gather(*(call() for call in (query, query_async) * 10), query_in_process())
    return await query_in_process()


async def main(is_intercepted: bool) -> None:
    app = [query_all, query, query_async, query_in_process, [interceptor] * is_intercepted]
    async with testing.environment(app) as env:
        print(await env.client.run(query_all), count_open_connections())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] == "True"))
