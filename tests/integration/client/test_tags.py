"""Starts, filters and schedules all read `tags` in the same way."""

import pytest

from tests.integration.client import app


@pytest.mark.parametrize(
    ("build_tags", "expected"),
    [
        pytest.param(lambda: "abc", ("abc",), id="string"),
        pytest.param(lambda: ["b", "a", "b"], ("b", "a"), id="duplicates"),
        pytest.param(lambda: iter(["b", "a"]), ("b", "a"), id="iterator"),
    ],
)
async def test_valid_tags_are_normalized_identically(perdure_env, build_tags, expected):
    async with perdure_env(app) as env:
        client, schedules = env.client, env.client.schedules
        await client.start(app.Cart, id="untagged")
        for workflow in app.Cart, "Cart":
            handle = await client.start(workflow, tags=build_tags())
            assert (await handle.describe()).tags == expected
        assert [run.tags async for run in client.list(tags=build_tags())] == [expected] * 2

        await schedules.create("created", app.Cart, every=3600, tags=build_tags())
        await schedules.create("updated", app.Cart, every=3600, tags=["old"])
        await schedules.update("updated", tags=build_tags())
        for name in "created", "updated":
            assert (await schedules.describe(name)).schedule.tags == expected
            run = await client.handle(await schedules.trigger(name)).describe()
            assert run.tags == (f"schedule:{name}", *expected)


@pytest.mark.parametrize(
    ("tags", "error", "message"),
    [
        ("", ValueError, "tag must have 1 to 256 characters"),
        ([1], TypeError, "tag must be a string"),
        (list(map(str, range(51))), ValueError, "at most 50 items, got 51"),
    ],
    ids=["empty", "number", "too_many"],
)
async def test_invalid_tags_raise_the_same_error(perdure_env, tags, error, message):
    async with perdure_env(app) as env:
        with pytest.raises(error, match=message):
            await env.client.start(app.Cart, tags=tags)
        with pytest.raises(error, match=message):
            await env.client.list_page(tags=tags)
        with pytest.raises(error, match=message):
            await env.client.schedules.create("s", app.Cart, every=3600, tags=tags)
