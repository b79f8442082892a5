"""A workflow's log line is written once, however often its run is replayed or evicted."""

import asyncio
import logging

import loguru
import pytest
import structlog

from perdure import workflow


@pytest.fixture
def lines():
    """The message and the calling function of each line that loguru or structlog has written."""
    lines = []

    def record_event(logger, method_name, event):
        lines.append((event["event"], event["func_name"]))
        raise structlog.DropEvent

    def record_message(message):
        lines.append((message.record["message"], message.record["function"]))

    call_site = structlog.processors.CallsiteParameter.FUNC_NAME
    structlog.configure([structlog.processors.CallsiteParameterAdder([call_site]), record_event])
    sink_id = loguru.logger.add(record_message)
    yield lines
    loguru.logger.remove(sink_id)
    structlog.reset_defaults()


def test_each_library_writes_a_line_once(start_run, lines, caplog):
    @workflow.define
    async def write_lines() -> None:
        logging.getLogger("app").warning("logging")
        loguru.logger.info("loguru")
        structlog.get_logger().info("structlog")
        await structlog.get_logger().ainfo("async")
        try:
            await asyncio.sleep(1)
            await asyncio.sleep(1)
        finally:
            loguru.logger.info("evicted")
            structlog.get_logger().info("evicted")

    run = start_run(write_lines)
    run.decide()
    run.deploy_code(write_lines)
    assert run.fire_timer(1).decide() == ["timer 2"]
    assert lines == [(message, "write_lines") for message in ("loguru", "structlog", "async")]
    assert caplog.messages == ["logging"]


def test_is_replaying_is_false_only_the_first_time(start_run):
    observed = []

    @workflow.define
    async def observe() -> None:
        observed.append(("before", workflow.is_replaying()))
        await asyncio.sleep(1)
        observed.append(("after", workflow.is_replaying()))

    run = start_run(observe, verify=False)
    run.decide()
    run.deploy_code(observe)
    run.fire_timer(1).decide()
    assert observed == [("before", False), ("before", True), ("after", False)]
    assert not workflow.is_replaying()
