"""Renders a graph as text: one row per task, and a column from each task to its children."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

MAX_ROWS = 200
MAX_COLUMNS = 30
MAX_STAGES_SHOWN = 20


def render_graph(
    parents: Mapping[str, Sequence[str]], symbols: Mapping[str, str]
) -> list[str] | None:
    """Returns a row per task, or None if too large. `parents` must be in topological order."""
    if len(parents) > MAX_ROWS:
        return None
    undrawn_edges = Counter(parent for parent_ids in parents.values() for parent in parent_ids)
    columns: list[str | None] = []  # the task whose edges occupy each column
    rows = []
    for task_id, parent_ids in parents.items():
        sources = [columns.index(parent) for parent in parent_ids]
        undrawn_edges.subtract(parent_ids)
        for index in sources:
            if not undrawn_edges[columns[index] or ""]:
                columns[index] = None
        if None not in columns:
            columns.append(None)
        freed = (index for index in sources if columns[index] is None)
        target = min(freed, default=columns.index(None))
        rows.append(_render_row(columns, sources, target, symbols[task_id]))
        columns[target] = task_id if undrawn_edges[task_id] else None
    width = 2 * len(columns) - 1
    return [row.ljust(width) for row in rows] if len(columns) <= MAX_COLUMNS else None


def _render_row(columns: list[str | None], sources: list[int], target: int, symbol: str) -> str:
    """Draws `symbol` in the column `target`, with an edge from each column in `sources`."""
    first, last = min([target, *sources]), max([target, *sources])
    cells = []
    for index, task_id in enumerate(columns):
        if index == target:
            cell = symbol
        elif index in sources:
            cell = ("├┼┤" if task_id else "╰┴╯")[(index > first) + (index == last)]
        else:
            cell = "│" if task_id else "─" if first < index < last else " "
        cells.append(cell + ("─" if first <= index < last else " "))
    return "".join(cells).rstrip()


def render_stage_summary(stages: Mapping[str, int]) -> list[str]:
    """Returns one line per stage, for a graph that is too large to draw."""
    lines = []
    for stage, group in groupby(stages, key=stages.__getitem__):
        task_ids = list(group)
        suffix = f" and {len(task_ids) - 3:,} more" if len(task_ids) > 3 else ""
        lines.append(f"stage {stage + 1:,}: {', '.join(task_ids[:3])}{suffix}")
    if len(lines) > MAX_STAGES_SHOWN:
        half = MAX_STAGES_SHOWN // 2
        lines[half:-half] = [f"({len(lines) - 2 * half:,} more stages)"]
    return lines
