"""A workflow whose activities write to one stream under faults, and the checker of its readers."""

import asyncio
import json
from collections import defaultdict

from perdure import activity, workflow
from tests.support.checkers.app import UNLIMITED_ATTEMPTS
from tests.support.checkers.operation_log import OperationType

STREAM_NAME = "items"
ITEMS_PER_ATTEMPT = 6
WORKFLOW_WRITER = -1

# An item is [round, writer, attempt, index]. Each round is one run.


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def write_items(round_index: int, writer: int, interval_s: float, failure_count: int) -> int:
    attempt = activity.info().attempt
    for index in range(ITEMS_PER_ATTEMPT):
        if index % 2:
            await asyncio.sleep(interval_s)
        activity.write_stream(STREAM_NAME, [round_index, writer, attempt, index])
        if index == 3 and attempt <= failure_count:
            raise ConnectionError("injected")
    return attempt


@workflow.define
async def stream_rounds(
    failure_counts: list[list[int]], interval_s: float, attempts: list[list[int]]
) -> list[list[int]]:
    """Returns the number of the attempt that succeeded, for each writer of each round."""
    round_index = len(attempts)
    workflow.write_stream(STREAM_NAME, [round_index, WORKFLOW_WRITER, 0, 0])
    calls = [
        write_items(round_index, writer, interval_s, failure_count)
        for writer, failure_count in enumerate(failure_counts[round_index])
    ]
    attempts = [*attempts, await asyncio.gather(*calls)]
    workflow.write_stream(STREAM_NAME, [round_index, WORKFLOW_WRITER, 0, 1])
    if len(attempts) < len(failure_counts):
        workflow.continue_as_new(failure_counts, interval_s, attempts)
    return attempts


def check_streams(snapshot):
    """After its resets, every reader has the same items: each successful writer's, in order."""
    reads_by_id = defaultdict(list)
    for read in snapshot.operations[OperationType.STREAM_READ]:
        reads_by_id[read.workflow_id].append(read)
    for id, reads in reads_by_id.items():
        attempts = json.loads(snapshot.decode_history(snapshot.runs[id][-1])[-1].result)
        final_lists = []
        for read in reads:
            items = []
            for value in read.value:
                if isinstance(value, list):
                    items.append(value)
                elif read.key == "later" or not 0 < value <= len(items):
                    yield f"a {read.key} reader of {id} got a reset of {value} after {items}"
                else:
                    del items[-value:]
            if sorted(items, key=_get_writer_order) != list(_iter_expected_items(attempts)):
                yield f"a {read.key} reader of {id} has {items}, but the attempts were {attempts}"
            elif items != sorted(items, key=_get_phase):
                yield f"a {read.key} reader of {id} has items out of order: {items}"
            final_lists.append(items)
        if any(items != final_lists[0] for items in final_lists):
            yield f"the readers of {id} have different items: {final_lists}"


def _get_phase(item):
    """The workflow writes its first item of a round before the activities, and its second after."""
    round_index, writer, _, index = item
    return round_index, 2 * index if writer == WORKFLOW_WRITER else 1


def _get_writer_order(item):
    return *_get_phase(item), item[1]


def _iter_expected_items(attempts):
    for round_index, round_attempts in enumerate(attempts):
        yield [round_index, WORKFLOW_WRITER, 0, 0]
        for writer, attempt in enumerate(round_attempts):
            for index in range(ITEMS_PER_ATTEMPT):
                yield [round_index, writer, attempt, index]
        yield [round_index, WORKFLOW_WRITER, 0, 1]
