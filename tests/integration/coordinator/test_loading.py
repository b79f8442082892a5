from perdure import workflow
from perdure.coordinator.state.loading import load_entries
from perdure.shared.protocol import keys
from perdure.testing import environment


@workflow.define
async def finish() -> str:
    return "done"


async def test_a_closed_run_whose_last_event_is_unreadable_is_not_loaded(monkeypatch, caplog):
    async with environment(finish) as env:
        for workflow_id in "intact", "corrupt":
            await env.client.run(finish, id=workflow_id)
        store, run = env.client.store, await env.client.reader.get_run("corrupt")
        corrupt_key, read_logs = keys.build_history_key("corrupt", run.run_id), store.logs

        async def read_corrupt_logs(ranges):
            logs = zip(ranges, await read_logs(ranges), strict=True)
            return [[b"\xc1"] if key == corrupt_key else log for (_, key, *_), log in logs]

        monkeypatch.setattr(store, "logs", read_corrupt_logs)
        entries = await load_entries(store, None, {"intact": 0, "corrupt": 0})
    assert {key: entry.state.outcome.result for key, entry in entries.items()} == {
        "intact": '"done"'
    }
    assert "cannot read the last event of workflow 'corrupt'" in caplog.text
