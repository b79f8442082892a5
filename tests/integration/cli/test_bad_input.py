"""Invalid input produces one error line that names the cause, and a non-zero exit code."""

from pathlib import Path

import pytest

from perdure.cli import COMMANDS
from perdure.starter.visibility import workflow_types
from tests.support.managed_process import find_free_port

APP = "tests.integration.cli.app"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", APP], "expected APP:WORKFLOW"),
        (["run", f"{APP}:gret", "ada"], "'gret' is unknown; the app has Counter,"),
        (["run", f"{APP}:greet"], "missing a required argument: 'name'"),
        (["run", f"{APP}:get_weight", '{"to": "Ada", "grams": "heavy"}'], "grams"),
        (["run", f"{APP}:get_weight", '{"to": "Ada",'], "argument 1 is not valid JSON"),
        (["run", f"{APP}:get_weight", "@absent.json"], "cannot read absent.json"),
        (["run", f"{APP}:get_weight", "@latin.json"], "latin.json is not UTF-8"),
        (["run", f"{APP}:get_weight", "@broken.py"], "broken.py is not valid JSON"),
        (["run", f"{APP}:echo", "[" * 5_000], "argument 1"),
        (["run", f"{APP}:echo", "-5", "--wiat"], "No such option"),
        (["run", "absent.py:greet"], "there is no file absent.py"),
        (["run", "broken.py:greet"], "broken.py:1: ZeroDivisionError"),
        (["dev", "broken.py"], "broken.py:1: ZeroDivisionError"),
        (["start", "greet", "ada"], "perdure.db"),
        (["start", "greet", "--delay", "soon"], "'soon' is not a duration"),
        (["list", "--since", "tuesday"], "'tuesday' is not a time"),
        (["list", "--redis-url", "redis://127.0.0.1"], "PERDURE_AMQP_URL is not set"),
        (["--shards", "many", "list"], "shards"),
        (["coordinator"], "needs PERDURE_REDIS_URL and PERDURE_AMQP_URL"),
        (["decider", APP], "needs PERDURE_REDIS_URL"),
        (["worker", APP], "needs PERDURE_REDIS_URL"),
        (["histroy"], "'history'"),
        (["schedule", "creat"], "'create'"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_stored(invoke, arguments, expected_message):
    Path("broken.py").write_text("1 / 0\n")
    Path("latin.json").write_bytes('"Zoë"'.encode("latin-1"))
    assert expected_message in invoke(*arguments).error_line
    assert not Path("perdure.db").exists()


async def test_the_engine_rejects_invalid_requests(cli, monkeypatch):
    monkeypatch.setattr(workflow_types, "TYPE_WAIT_TIMEOUT_S", 0.1)
    assert "greet" in (await cli("start", "gret")).error_line
    assert "greet" in (await cli("start", "greet", "a", "b")).error_line
    assert "grams" in (await cli("start", "get_weight", '{"to": "Ada"}')).error_line
    for command in ("describe", "history", "result", "cancel", "terminate", "delete"):
        assert "'absent'" in (await cli(command, "absent")).error_line
    assert (await cli("list", "--json")).json == []


@pytest.mark.parametrize("command", [["workers"], ["start", "greet", "x"], ["worker", APP]])
@pytest.mark.parametrize("server", ["Redis", "RabbitMQ"])
def test_an_unreachable_server_is_named_without_its_password(
    invoke, redis_url, amqp_url, namespace, server, command
):
    unused_address = f"user:secret@127.0.0.1:{find_free_port()}"
    if server == "Redis":
        redis_url = f"redis://{unused_address}"
    else:
        amqp_url = f"amqp://{unused_address}"
    options = ["--redis-url", redis_url, "--amqp-url", amqp_url, "--namespace", namespace]
    error_line = invoke(*options, *command).error_line
    assert server in error_line
    assert "secret" not in error_line


def test_every_command_has_help(invoke):
    main_help = invoke("--help").stdout
    for name in [name for section in COMMANDS.values() for name in section]:
        assert f"\n  {name} " in main_help
        assert invoke(name, "--help").stdout.startswith(f"Usage: perdure {name}")
    assert "--delay DURATION" in invoke("start", "--help").stdout
