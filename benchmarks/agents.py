"""Measures a long pydantic-ai conversation, with a scripted model, on the embedded engine."""

import asyncio
import random
import statistics
import string
import tempfile
import time
from collections.abc import AsyncIterator
from itertools import pairwise
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse, TextPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import perdure
from benchmarks.harness.report import Report, define_suite
from perdure import workflow
from perdure.integrations.pydantic_ai import PerdureDurability

TURN_COUNT = 200
PROMPT_WORD_COUNT = 40
ANSWER_WORD_COUNT = 130
_generator = random.Random(0)
WORDS = ["".join(_generator.choices(string.ascii_lowercase, k=5)) + " " for _ in range(5_000)]


async def measure_conversation(stream: str | None) -> tuple[float, ...]:
    request_times_s: list[float] = []
    read_tokens = asyncio.Semaphore(0)

    def list_words(messages: list[ModelMessage]) -> list[str]:
        request_times_s.append(time.process_time())
        return random.Random(len(messages)).choices(WORDS, k=ANSWER_WORD_COUNT)

    async def build_answer(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
        return ModelResponse([TextPart("".join(list_words(messages)))])

    async def stream_answer(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str]:
        for word in list_words(messages):
            yield word
            await read_tokens.acquire()  # As from a real provider, each token has its own commit.

    model = FunctionModel(build_answer, stream_function=stream_answer, model_name="scripted")
    agent = Agent(model, name="chat", capabilities=[PerdureDurability(stream=stream)])

    @workflow.define
    async def converse() -> int:
        messages: list[ModelMessage] = []
        for index in range(TURN_COUNT):
            prompt = "".join(random.Random(f"prompt {index}").choices(WORDS, k=PROMPT_WORD_COUNT))
            messages = (await agent.run(prompt, message_history=messages)).all_messages()
        return len(ModelMessagesTypeAdapter.dump_json(messages))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "perdure.db")
        async with perdure.embedded(agent, converse, db=str(path)) as client:
            handle = await client.start(converse, id="chat")
            async for item in handle.read_stream("events"):
                if item.value["event_kind"] in ("part_start", "part_delta"):
                    read_tokens.release()
            conversation_bytes = await handle.result()
        file_bytes = path.stat().st_size
        async with perdure.embedded(agent, converse, db=str(path)) as client:
            start_time_s = time.process_time()
            await client.handle("chat").stack()
            replay_s = time.process_time() - start_time_s
    turns_ms = [1000 * (end - start) for start, end in pairwise(request_times_s)]
    first_ms, last_ms = statistics.median(turns_ms[:20]), statistics.median(turns_ms[-20:])
    return conversation_bytes / 1e3, file_bytes / 1e6, first_ms, last_ms, replay_s


@define_suite
async def run_suite(report: Report) -> None:
    """Measures the storage and the CPU time of a conversation of 200 turns."""
    columns = ("conversation KB", "file MB", "first turns, ms", "last turns, ms", "replay, s")
    table = report.add_table("An agent's conversation", "stream", *columns)
    for stream in (None, "events"):
        with report.capture_failure(f"stream={stream}"):
            table.add_row(str(stream), *await measure_conversation(stream))
