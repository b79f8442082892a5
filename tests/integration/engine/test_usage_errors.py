"""Error messages for incorrect use."""

import contextlib
from datetime import timedelta

import pytest

import perdure
from perdure import SettingsError, activity, testing, workflow
from perdure.engine import embedded_engine
from perdure.engine.keywords import resolve_embedded_settings
from perdure.shared.config.settings import Settings
from tests.support.polling import wait_until

URLS = {"redis_url": "redis://127.0.0.1:1", "amqp_url": "amqp://127.0.0.1:1"}


@activity.define
async def wrap_gift(gift: str) -> str:
    return f"[{gift}]"


@workflow.define
async def send_gift(gift: str) -> str:
    return await wrap_gift(gift)


@pytest.mark.parametrize("text", ["7d", "1w", "6d24h", "604800", "P7D"])
def test_a_variable_takes_the_same_durations_as_a_flag(text, monkeypatch):
    monkeypatch.setenv("PERDURE_DELETE_AFTER", text)
    assert Settings.load().delete_after == timedelta(days=7)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("PERDURE_DELETE_AFTER", "soon", "a duration"),
        ("PERDURE_DELETE_AFTER", "-P1D", "a duration"),
        ("PERDURE_DELETE_AFTER", "1.2.3", "a duration"),
        ("PERDURE_SHARDS", "many", "a whole number"),
        ("PERDURE_ACCEPT_DATA_LOSS", "perhaps", "true or false"),
    ],
)
def test_the_error_names_an_invalid_variable(name, text, expected, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(SettingsError, match=f"{name} .* must be {expected}"):
        Settings.load()


def test_settings_are_known_keywords():
    with pytest.raises(SettingsError, match=r"'redis' is not a setting.*redis_url"):
        perdure.embedded(send_gift, redis="redis://127.0.0.1:1")
    with pytest.raises(TypeError, match="settings are keywords"), perdure.connect_sync("shop.db"):
        pass


async def test_a_warning_names_an_activity_without_a_worker(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(embedded_engine, "WORKER_CHECK_INTERVAL_S", 0.02)
    async with perdure.embedded(send_gift, db=tmp_path / "perdure.db") as client:
        handle = await client.start(send_gift, "socks", id="gift")
        await wait_until(lambda: "nothing serves the activity 'wrap_gift'" in caplog.text)
        with pytest.raises(TimeoutError, match=r"'gift' gave no result in 0\.1 s"):
            await handle.result(timeout=0.1)
    assert caplog.text.count("nothing serves") == 1


async def test_a_workflow_argument_passed_by_keyword_is_rejected(tmp_path):
    async with perdure.embedded(send_gift, db=tmp_path / "perdure.db") as client:
        with pytest.raises(TypeError, match="arguments are positional"):
            await client.run(send_gift, gift="socks")


@pytest.mark.parametrize(
    ("constructor", "keywords"),
    [
        (perdure.embedded, {"redis_url": "redis://127.0.0.1:1"}),
        (perdure.embedded, {"amqp_url": "amqp://127.0.0.1:1"}),
        (perdure.embedded, {"shards": 4}),
        (perdure.embedded, {"telemetry_port": 0}),
        (perdure.embedded, {"archive_after": "1h"}),
        (perdure.connect, {"delete_after": "1h"}),
        (perdure.connect, {"log_level": "debug"}),
        (perdure.connect, {"db": "shop.db", **URLS}),
        (testing.environment, {"db": "shop.db"}),
        (testing.environment, {"delete_after": "1h"}),
    ],
)
async def test_a_keyword_without_effect_is_rejected(constructor, keywords):
    with pytest.raises(SettingsError, match=f"keyword {next(iter(keywords))} has no effect"):
        async with constructor(**keywords):
            pass


def test_embedded_rejects_urls_in_settings_unless_they_are_from_the_environment(monkeypatch):
    with pytest.raises(SettingsError, match="URLs have no effect"):
        perdure.embedded(settings=Settings(**URLS))
    for name, url in URLS.items():
        monkeypatch.setenv(f"PERDURE_{name.upper()}", url)
    assert not resolve_embedded_settings(Settings.load(), {}).uses_services


ACTIVITY_CELL = "@activity.define\nasync def get_text() -> str: return {!r}"
WORKFLOW_CELL = "@workflow.define\nasync def greet() -> str: return {!r} + await get_text()"


@pytest.mark.parametrize(
    ("cell", "label", "expected"),
    [
        (ACTIVITY_CELL, "activity get_text", "old new "),
        (WORKFLOW_CELL, "workflow greet", "new old "),
    ],
)
async def test_a_start_after_a_redefinition_is_rejected(tmp_path, cell, label, expected):
    notebook = {"activity": activity, "workflow": workflow, "__name__": "notebook"}

    def open_engine():
        return perdure.embedded(notebook["greet"], notebook["get_text"], db=tmp_path / "perdure.db")

    exec(f"{ACTIVITY_CELL}\n{WORKFLOW_CELL}".format("old ", "old "), notebook)
    async with open_engine() as client:
        assert await client.run(notebook["greet"]) == "old old "
        exec(cell.format("new "), notebook)
        for target in notebook["greet"], "greet":
            with pytest.raises(perdure.AppError, match=f"{label} has another definition"):
                await client.run(target)
            with pytest.raises(perdure.AppError, match=f"{label} has another definition"):
                await client.schedules.create("greeting", target, every=60)
    async with open_engine() as client:
        assert await client.run(notebook["greet"]) == expected


async def test_an_old_engine_that_stays_open_runs_no_replaced_code(tmp_path):
    notebook = {"activity": activity, "workflow": workflow, "__name__": "notebook"}
    async with contextlib.AsyncExitStack() as stack:

        async def run_cells(activity_text, workflow_text):
            cells = f"{ACTIVITY_CELL}\n{WORKFLOW_CELL}".format(activity_text, workflow_text)
            exec(cells, notebook)
            engine = perdure.embedded(notebook["greet"], notebook["get_text"], db=tmp_path / "db")
            return await (await stack.enter_async_context(engine)).run(notebook["greet"])

        assert await run_cells("Ada", "Hi ") == "Hi Ada"
        assert await run_cells("Ada", "Hello ") == "Hello Ada"
        with pytest.raises(perdure.AppError, match=r"get_text .* another engine in this process"):
            await run_cells("Grace", "Hello ")
