// The cards that show a run's outcome, or its pending operations and stack trace.

import {
  renderActionButton,
  renderBadge,
  renderCard,
  renderCollapsibleList,
  renderErrorCard,
  renderFailure,
  renderJson,
  renderTime,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";

// Matches the entries of `waiting_for` that the page renders from structured fields instead.
const DUPLICATE_ENTRY_PATTERN = /^(activity|timer|child|workflow|fixed code)\b/;

function renderActivityItem(activity, api, refresh) {
  const retryNow = () => api.post("/retry-now", { activity_id: activity.id });
  return h(
    "li",
    { "data-key": activity.id },
    h(
      "div.item-header",
      renderBadge(activity.state),
      h("strong", activity.name),
      !/^\d+$/.test(activity.id) && h("code", activity.id),
      h(
        "span.muted",
        activity.attempt > 1 && `attempt ${activity.attempt} `,
        activity.worker && `on ${activity.worker} `,
        activity.next_attempt && ["starts ", renderTime(activity.next_attempt), " "],
        activity.cancel_requested && "· cancel requested",
      ),
      activity.progress != null &&
        h("progress", { value: activity.progress, "aria-label": "Progress" }),
      activity.state === "retrying" &&
        renderActionButton(
          "Retry this now",
          retryNow,
          "Retrying.",
          refresh,
          "borderless align-end",
        ),
    ),
    activity.served === false &&
      h("p.error-message", `No worker serves it on queue ${activity.queue}.`),
    activity.last_failure && renderFailure(activity.last_failure, false),
    activity.heartbeat != null &&
      h("details", h("summary", "Last heartbeat"), renderJson(activity.heartbeat)),
  );
}

function renderPendingCard(run, api, refresh) {
  const renderItem = (...content) => h("li", h("div.item-header", content));
  const items = [
    ...run.waiting_for
      .filter((text) => !DUPLICATE_ENTRY_PATTERN.test(text))
      .map((text) => renderItem(text)),
    ...run.activities.map((activity) => renderActivityItem(activity, api, refresh)),
    ...(run.open.children ? [renderItem(formatCount(run.open.children, "child workflow"))] : []),
    ...run.timers.map((timer) =>
      renderItem(renderBadge("waiting", "timer"), h("span", "fires ", renderTime(timer.fires))),
    ),
    ...run.updates.map((name) => renderItem(renderBadge("running", "update"), name)),
  ];
  const omittedCount =
    run.open.activities - run.activities.length + run.open.timers - run.timers.length;
  return (
    items.length > 0 &&
    renderCard("Waiting for", renderCollapsibleList(items, items.length + omittedCount))
  );
}

function renderStackCard({ tasks, error }) {
  if (error) return renderCard("Source", h("p.muted", error));
  const tasksByStack = Map.groupBy(
    tasks.filter((task) => task.frames.length),
    (task) => JSON.stringify([task.frames, task.waiting_for]),
  );
  const renderFrame = ({ file, line, source, function: name }) =>
    h(
      "div.stack-frame",
      h("code", source),
      h("small", { title: file }, `${file.split("/").slice(-2).join("/")}:${line} in ${name}`),
    );
  const items = [...tasksByStack.values()].map(([task, ...duplicates]) =>
    h(
      "li",
      task.frames.map(renderFrame),
      h(
        "small.muted",
        duplicates.length ? `${duplicates.length + 1} tasks wait` : "Waits",
        ` for ${task.waiting_for}`,
      ),
    ),
  );
  return items.length > 0 && renderCard("Source", renderCollapsibleList(items));
}

export function renderStatusCards(run, stack, api, refresh) {
  const failureTitle = run.status === "terminated" ? "Terminated" : "Failed";
  const rejectedSignals = run.rejected_signals.map((signal) =>
    h("li", `Event ${signal.event_id}: ${signal.reason}`),
  );
  return [
    run.stuck &&
      renderErrorCard(
        "Stuck",
        h("p.muted", "The run keeps its state, and resumes once fixed code is deployed."),
        renderFailure(run.stuck),
      ),
    run.failure && renderErrorCard(failureTitle, renderFailure(run.failure)),
    run.status === "completed" && renderCard("Result", renderJson(run.result)),
    !run.closed && renderPendingCard(run, api, refresh),
    !run.closed && !run.stuck && stack && renderStackCard(stack),
    rejectedSignals.length > 0 &&
      renderErrorCard("Rejected signals", renderCollapsibleList(rejectedSignals)),
  ];
}
