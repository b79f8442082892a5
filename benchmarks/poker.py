"""Runs the poker example, which combines updates, children, signals and continue-as-new."""

import time

import click

from benchmarks.harness.cluster import MODES, open_engine
from benchmarks.harness.load import check_equal
from benchmarks.harness.report import Report, add_selection_option, define_suite
from examples.poker.app import play_tournament


@define_suite
@add_selection_option("--modes", MODES)
@click.option("--players", "player_count", type=click.IntRange(2), default=1_000, show_default=True)
async def run_suite(report: Report, modes: list[str], player_count: int) -> None:
    """Times one poker tournament, from the first buy-in to the final ranking."""
    columns = ("mode", "players", "tables", "seconds", "CPU seconds")
    table = report.add_table("Poker tournament", *columns)
    for mode in modes:
        with report.capture_failure(mode):
            async with open_engine(mode, "examples.poker.app") as engine:
                with engine.monitor_usage() as usage:
                    start_time_s = time.perf_counter()
                    ranking = await play_tournament(engine.client, player_count)
                    elapsed_s = time.perf_counter() - start_time_s
                expected = sorted(f"player-{index + 1}" for index in range(player_count))
                check_equal(sorted(ranking), expected)
                table_ids = [run.id async for run in engine.client.list(type="Table")]
                for table_id in table_ids:
                    check_equal(await engine.client.handle(table_id).result(), None)
                cpu_s = sum(usage.cpu_s.values())
                table.add_row(mode, player_count, len(table_ids), elapsed_s, cpu_s)
