"""`perdure run`, in this process."""

import json
from pathlib import Path

APP = "tests.integration.cli.app"


def test_only_the_result_goes_to_standard_output(invoke):
    result = invoke("run", f"{APP}:greet", "verbose", "--id", "g")
    assert result.stdout == '"HELLO VERBOSE"\n'
    assert "activity output" in result.stderr
    assert "WorkflowExecutionCompleted" in invoke("history", "g").stdout


def test_a_failure_exits_non_zero(invoke):
    result = invoke("run", f"{APP}:fail", "out of stock")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "out of stock" in result.stderr.splitlines()[-1]


def test_a_repeated_id_returns_the_result_only_for_the_same_workflow_and_input(invoke):
    parcel = '{"to": "Ada", "grams": 5}'
    assert invoke("run", f"{APP}:get_weight", parcel, "--id", "w").json == 5
    assert invoke("run", f"{APP}:get_weight", parcel, "--id", "w").json == 5
    other_parcel = parcel.replace("5", "6")
    assert (
        "other arguments"
        in invoke("run", f"{APP}:get_weight", other_parcel, "--id", "w").error_line
    )
    assert "a run of get_weight" in invoke("run", f"{APP}:echo", "--id", "w").error_line


def test_flags_override_the_environment(invoke, monkeypatch):
    monkeypatch.setenv("PERDURE_DB", "environment.db")
    invoke("--db", "before.db", "run", f"{APP}:echo")
    invoke("run", f"{APP}:echo", "--db", "after.db")
    assert sorted(path.name for path in Path().glob("*.db")) == ["after.db", "before.db"]


def test_run_serves_the_queues_that_the_app_names(invoke):
    Path("queued.py").write_text(
        "from perdure import activity, workflow\n"
        "@activity.define(queue='gpu')\n"
        "def render() -> int: return 1\n"
        "@workflow.define(queue='films')\n"
        "async def film() -> int: return await render()\n"
    )
    assert invoke("run", "queued.py:film").json == 1


def test_watch_resumes_after_a_cursor(invoke):
    invoke("run", f"{APP}:greet", "ada", "--id", "g")
    lines = invoke("watch", "g", "--json").stdout.splitlines()
    cursor = json.loads(lines[2])["cursor"]
    assert invoke("watch", "g", "--json", "--after", cursor).stdout.splitlines() == lines[3:]
    assert "requires the id" in invoke("watch", "--after", cursor).error_line


def test_a_flag_without_effect_is_rejected(invoke):
    urls = ("--redis-url", "redis://127.0.0.1:1", "--amqp-url", "amqp://127.0.0.1:1")
    assert "no effect" in invoke("run", f"{APP}:echo", *urls).error_line
    assert "--db has no effect" in invoke("list", "--db", "shop.db", *urls).error_line


def test_a_stuck_run_is_logged_once(invoke):
    Path("buggy.py").write_text(
        "from perdure import workflow\n@workflow.define\nasync def divide(): return 1 / 0\n"
    )
    result = invoke("run", "buggy.py:divide")
    assert (result.exit_code, result.stderr.count("WARNING")) == (1, 1)
