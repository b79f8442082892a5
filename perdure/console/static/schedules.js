// The page that lists schedules.

import { getJson, postJson, startPolling } from "./api.js";
import {
  buildRunListHref,
  renderActionButton,
  renderBadge,
  renderEmptyState,
  renderOperatorButton,
  renderTable,
  renderTime,
} from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatDuration, formatNumber } from "./format.js";
import {
  buildSchedulePath,
  openBackfillDialog,
  openCreateDialog,
  openDeleteDialog,
  openEditDialog,
  parseIsoSeconds,
} from "./schedule_dialogs.js";

function renderTiming({ schedule }) {
  if (!schedule.cron) return `every ${formatDuration(1000 * parseIsoSeconds(schedule.every))}`;
  return [h("code", schedule.cron), " ", h("small.muted", schedule.timezone)];
}

function renderScheduleActions({ schedule, paused, blocked }, refresh) {
  const path = buildSchedulePath(schedule.name);
  const renderPostButton = (text, action, successMessage) =>
    renderActionButton(text, () => postJson(`${path}/${action}`), successMessage, refresh);
  const renderDialogButton = (text, openScheduleDialog) =>
    renderOperatorButton(text, () => openScheduleDialog(schedule, refresh));
  return h(
    "div.buttons",
    // Every action but Delete would wait for a decider.
    !blocked && [
      renderPostButton("Run now", "trigger", "Started."),
      paused
        ? renderPostButton("Resume", "resume", "Resumed.")
        : renderPostButton("Pause", "pause", "Paused."),
      renderDialogButton("Edit", openEditDialog),
      renderDialogButton("Backfill", openBackfillDialog),
    ],
    renderDialogButton("Delete", openDeleteDialog),
  );
}

export function renderSchedulesPage(_query, signal) {
  const content = h("div");
  const renderState = ({ paused, blocked }) => {
    if (blocked) return renderBadge("failed", "blocked");
    return paused ? renderBadge("paused") : renderBadge("completed", "active");
  };
  const renderName = ({ schedule: { name }, blocked }) => [
    h("a", { href: buildRunListHref({ tag: `schedule:${name}` }) }, name),
    blocked && h("small.retry-summary", blocked),
  ];
  const columns = [
    ["State", renderState, "narrow-column"],
    ["Name", renderName],
    ["Workflow", (info) => info.schedule.workflow],
    ["When", renderTiming],
    ["Next", (info) => info.upcoming.length > 0 && renderTime(info.upcoming[0]), "numeric"],
    ["Started", (info) => formatNumber(info.started), "numeric"],
    ["Skipped", (info) => formatNumber(info.skipped), "numeric"],
    ["Actions", (info) => renderScheduleActions(info, refresh), "numeric operator-only"],
  ];
  const refresh = startPolling(signal, async () => {
    const { schedules } = await getJson("schedules", {}, signal);
    const table = renderTable("Schedules", columns, schedules, (info) => info.schedule.name);
    patchChildren(content, schedules.length ? table : renderEmptyState("No schedules."));
  });
  const onCreate = () => openCreateDialog(refresh);
  const createButton = renderOperatorButton("New schedule", onCreate, "primary");
  return h("div", h("div.heading", h("h1", "Schedules"), h("div.buttons", createButton)), content);
}
