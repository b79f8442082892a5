// The dialogs that create, edit, backfill and delete a schedule.

import { postJson, sendRequest } from "./api.js";
import { showToast } from "./components.js";
import {
  openDialog,
  parseArguments,
  renderField,
  renderInput,
  renderSelect,
  splitCommaList,
} from "./dialog.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { renderWorkflowFields } from "./start_dialog.js";

const OVERLAP_POLICIES = ["skip", "queue", "replace", "allow"];
const MISSED_POLICIES = ["latest", "skip", "all"];
const FIELD_PARSERS = { args: parseArguments, every: Number, tags: splitCommaList };

export const buildSchedulePath = (name) => `schedules/${encodeURIComponent(name)}`;

/** The API writes a duration in ISO 8601, with days and seconds only. */
export function parseIsoSeconds(text) {
  const [, days = 0, seconds = 0] = text.match(/^P(?:(\d+)D)?(?:T([\d.]+)S)?$/);
  return days * 86_400 + Number(seconds);
}

/** Converts a form's entries to a request body. An empty field is omitted, except for tags. */
const buildBody = (entries) =>
  Object.fromEntries(
    entries
      .filter(([name, text]) => text.trim() || name === "tags")
      .map(([name, text]) => [name, (FIELD_PARSERS[name] ?? String)(text)]),
  );

function renderOptionFields({ cron, every, timezone, overlap, missed, tags = [] }) {
  const everyAttributes = { type: "number", min: 1, value: every && parseIsoSeconds(every) };
  return h(
    "div.field-row",
    renderField("Cron", renderInput("cron", { placeholder: "0 9 * * MON-FRI", value: cron })),
    renderField("Or every (seconds)", renderInput("every", everyAttributes)),
    renderField("Time zone", renderInput("timezone", { value: timezone, required: true })),
    renderField("Tags", renderInput("tags", { value: tags.join(", ") })),
    renderField("If a run is still open", renderSelect("overlap", OVERLAP_POLICIES, overlap)),
    renderField("Missed firings", renderSelect("missed", MISSED_POLICIES, missed)),
  );
}

export async function openCreateDialog(refresh) {
  openDialog({
    title: "New schedule",
    submitLabel: "Create",
    fields: [
      renderField("Name", renderInput("name", { required: true })),
      await renderWorkflowFields(),
      renderOptionFields({ timezone: Intl.DateTimeFormat().resolvedOptions().timeZone }),
    ],
    async onSubmit(values) {
      await postJson("schedules", buildBody(Object.entries(values)));
      refresh();
    },
  });
}

/** Sends only the edited fields, so that a concurrent change of another field is kept. */
export function openEditDialog(schedule, refresh) {
  const textarea = h("textarea", { name: "args", rows: 3, placeholder: schedule.input });
  const hint = `A JSON array for ${schedule.workflow}. If empty, the arguments do not change.`;
  const dialog = openDialog({
    title: `Edit the schedule ${schedule.name}`,
    description: "Changed fire times apply from now.",
    submitLabel: "Save",
    fields: [renderOptionFields(schedule), renderField("Arguments", textarea, hint)],
    async onSubmit(values) {
      const entries = Object.entries(values).filter(([name, text]) => text !== initialValues[name]);
      if (!values.cron === !values.every) throw new Error("Set either a cron or an interval.");
      await sendRequest("PATCH", buildSchedulePath(schedule.name), { body: buildBody(entries) });
      showToast("Saved.");
      refresh();
    },
  });
  const initialValues = dialog.readValues();
}

export function openBackfillDialog({ name, timezone }, refresh) {
  const renderTimeField = (label, fieldName) =>
    renderField(label, renderInput(fieldName, { type: "datetime-local", required: true }));
  openDialog({
    title: `Backfill the schedule ${name}`,
    description: `Runs each firing in this range that has no run. Times are in ${timezone}.`,
    submitLabel: "Backfill",
    fields: [renderTimeField("First", "first"), renderTimeField("Last", "last")],
    async onSubmit(bounds) {
      const { ids } = await postJson(`${buildSchedulePath(name)}/backfill`, bounds);
      showToast(`Queued ${formatCount(ids.length, "firing")}.`);
      refresh();
    },
  });
}

export const openDeleteDialog = ({ name }, refresh) =>
  openDialog({
    title: `Delete the schedule ${name}?`,
    description: "Runs that it has started continue.",
    submitLabel: "Delete",
    isDestructive: true,
    onSubmit: async () => refresh(await sendRequest("DELETE", buildSchedulePath(name))),
  });
