"""A sales report as a task graph.

perdure graph check examples/graph/report.json
perdure graph run examples/graph/report.json examples/graph/app.py
"""

from perdure import GraphTask, TaskResult, activity


@activity.define(version="1")
async def sales(task: GraphTask) -> int:
    return sum(task.metadata["orders"])


@activity.define(version="1")
async def total(task: GraphTask) -> int:
    return sum(task.parents.values())


@activity.define(version="1")
async def best(task: GraphTask) -> str:
    return max(task.parents, key=task.parents.__getitem__)


@activity.define(version="1")
async def publish(task: GraphTask) -> str | TaskResult:
    if not task.parents["total"]:
        return TaskResult("FAILED_STOP", "there are no sales to report")
    return f"Sales were {task.parents['total']}, led by the {task.parents['best']}."
