// The side panel, which shows the details of the selected span, event or task.

import { setRefreshError } from "./api.js";
import {
  renderBadge,
  renderEmptyState,
  renderFailure,
  renderJson,
  renderPayload,
  renderProperties,
  renderRunLink,
} from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatDuration, formatIdentifier, formatTime } from "./format.js";
import { renderForkButton } from "./run_actions.js";
import { computeSpanStatus } from "./span_status.js";

const PAYLOAD_FIELDS = ["input", "result", "details"];
const NON_ATTRIBUTE_FIELDS = new Set([
  ...PAYLOAD_FIELDS.flatMap((name) => [name, `${name}_text`]),
  ...["failure", "id", "type", "time_ms"],
]);
const PHASE_LABELS = {
  queued: "Queued",
  "earlier-attempts": "Earlier attempts",
  "last-attempt": "Ran",
};

const renderSection = (title, ...content) => [h("h4", title), content];

const renderPayloads = (event) =>
  PAYLOAD_FIELDS.map((name) => name in event && renderSection(name, renderPayload(event, name)));

function renderFailures(event) {
  const { first_failure: firstFailure, latest_failure: latestFailure } = event.retried ?? {};
  return [
    event.failure && renderSection("Failure", renderFailure(event.failure)),
    event.timeout_type &&
      renderSection("Timed out", h("p", formatIdentifier(event.timeout_type).toLowerCase())),
    firstFailure && renderSection("First attempt", renderFailure(firstFailure, false)),
    latestFailure &&
      event.retried.attempts > 2 &&
      renderSection("Previous attempt", renderFailure(latestFailure, false)),
  ];
}

export function createInspector(api) {
  const element = h("aside.inspector", { "aria-label": "Details", tabindex: 0 });
  // Incremented on each selection, so that a late response for an earlier one is discarded.
  let latestRequestId = 0;
  let cachedEvents = []; // Each refresh renders these again, and events are immutable.

  const fetchEvent = async (eventId) =>
    cachedEvents.find((event) => event.id === eventId) ??
    (await api.get("/history", { after: eventId - 1, limit: 1 })).events[0];

  async function showEvents(eventIds, renderContent) {
    const requestId = ++latestRequestId;
    try {
      const events = await Promise.all([...new Set(eventIds.filter(Boolean))].map(fetchEvent));
      if (requestId !== latestRequestId) return;
      cachedEvents = events;
      patchChildren(element, renderContent(events));
    } catch (error) {
      setRefreshError(error);
    }
  }

  function showSpan(span, run, task) {
    showEvents([span.event_id, span.started_event_id, span.closed_event_id], (events) => {
      const { state, attempts, phases, pendingActivity, isInstant } = computeSpanStatus(span, run);
      const worker =
        pendingActivity?.worker ?? events.at(-1).retried?.identity ?? events[1]?.identity;
      const timerDurationMs = events[0].start_to_fire_ms;
      const lastFailure = pendingActivity?.last_failure;
      return [
        h("h3", task?.id ?? span.name, " ", renderBadge(task?.state ?? state)),
        renderProperties([
          ...(isInstant ? [] : phases).map(([phase, startMs, endMs]) => [
            PHASE_LABELS[phase],
            (endMs > startMs || (phase !== "earlier-attempts" && span.closed_ms)) &&
              formatDuration(endMs - startMs),
          ]),
          ["Sub-run", task?.sub_run && renderRunLink(task.sub_run)],
          ["Message", !lastFailure && !events.at(-1).failure && task?.message],
          ["Timer duration", timerDurationMs && formatDuration(timerDurationMs)],
          ["Attempts", attempts > 1 && attempts],
          ["Worker", worker],
          ["Queue", events[0].activity && (events[0].activity.queue ?? "default")],
          ["Workflow", span.workflow_id && renderRunLink(span.workflow_id, span.run_id)],
          ["Events", events.map((event) => event.id).join(", ")],
          ["Began", formatTime(span.opened_ms)],
        ]),
        lastFailure && renderSection("Latest failure", renderFailure(lastFailure)),
        events.toReversed().map(renderFailures),
        events.map(renderPayloads),
        renderForkButton(run, api, span.event_id),
      ];
    });
  }

  function showEvent(eventId, run) {
    showEvents([eventId], ([event]) => {
      const attributes = Object.entries(event).filter(([name]) => !NON_ATTRIBUTE_FIELDS.has(name));
      const relatedRun = event.execution ?? event.source ?? event.parent ?? event.external;
      return [
        h("h3", `${event.id} · ${event.type}`),
        relatedRun &&
          renderProperties([
            ["Workflow", renderRunLink(relatedRun.workflow_id, relatedRun.run_id)],
          ]),
        renderFailures(event),
        renderPayloads(event),
        renderSection("Attributes", renderJson(Object.fromEntries(attributes))),
        renderForkButton(run, api, eventId),
      ];
    });
  }

  async function showTask(task, run) {
    const requestId = ++latestRequestId;
    const query = { event_id: task.event_id };
    const [span] = task.event_id
      ? ((await api.get("/timeline", query).catch(setRefreshError))?.rows ?? [])
      : [];
    if (requestId !== latestRequestId) return;
    if (span) return showSpan(span, run, task);
    patchChildren(
      element,
      h("h3", task.id, " ", renderBadge(task.state)),
      renderProperties([
        ["Activity", task.activity],
        ["Parents", task.parents.join(", ")],
        ["Message", task.message],
      ]),
    );
  }

  function clear() {
    latestRequestId++;
    patchChildren(
      element,
      renderEmptyState("Select a step or an event to see its payloads, attempts and tracebacks."),
    );
  }

  return { element, showSpan, showEvent, showTask, clear };
}
