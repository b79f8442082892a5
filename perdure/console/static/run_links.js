// The cards that link to a run's children, and to a graph's failed tasks.

import { buildQueryString } from "./api.js";
import {
  buildRunHref,
  GRAPH_TYPE,
  renderBadge,
  renderCard,
  renderCollapsibleList,
  renderErrorCard,
  renderRunLink,
} from "./components.js";
import { h } from "./dom.js";
import { formatDuration } from "./format.js";
import { computeSpanStatus } from "./span_status.js";

const MAX_LISTED_ITEMS = 100;

function renderChild(span, run) {
  const { state, endMs } = computeSpanStatus(span, run);
  return h(
    "li.item-header",
    { "data-key": span.workflow_id },
    renderBadge(state),
    renderRunLink(span.workflow_id, span.state === "open" ? null : span.run_id),
    span.name !== span.workflow_id && h("span.muted", span.name),
    span.opened_ms > 0 && h("span.numeric.align-end", formatDuration(endMs - span.opened_ms)),
  );
}

function renderFailedTask(task, run) {
  const href = buildRunHref(run.id) + buildQueryString({ run: run.run_id, task: task.id });
  const message = h("span.muted.truncate", task.message);
  return h("li.item-header", { "data-key": task.id }, h("a", { href }, task.id), message);
}

export function createLinkCards(api) {
  let children = { rows: [] };
  let graph = { tasks: [] };
  return {
    async update(run, hasNewEvents) {
      if (hasNewEvents && run.type === GRAPH_TYPE)
        graph = await api.get("/graph", { state: "failed", limit: MAX_LISTED_ITEMS });
      if (hasNewEvents || children.rows.some((span) => span.state === "open"))
        children = await api.get("/timeline", { children: true, limit: MAX_LISTED_ITEMS });
    },
    render(run) {
      const taskItems = graph.tasks.map((task) => renderFailedTask(task, run));
      const childItems = children.rows.map((span) => renderChild(span, run));
      return [
        taskItems.length > 0 &&
          renderErrorCard("Failed tasks", renderCollapsibleList(taskItems, graph.counts.failed)),
        childItems.length > 0 &&
          renderCard("Children", renderCollapsibleList(childItems, children.total)),
      ];
    },
  };
}
