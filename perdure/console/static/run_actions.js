// The buttons and dialogs that control and repair one run.

import {
  buildRunHref,
  renderActionButton,
  renderButton,
  renderOperatorButton,
} from "./components.js";
import { openDialog, renderCheckbox, renderField, renderInput } from "./dialog.js";
import { h } from "./dom.js";
import { openMessageDialog } from "./message_dialog.js";
import { createMessageSender } from "./message_ids.js";
import { renderIdInput } from "./start_dialog.js";

const RETRYABLE_STATUSES = ["failed", "terminated", "timed_out", "cancelled"];

const isSchedule = (run) => run.id.startsWith("perdure:schedule:");

export const renderForceCheckbox = () =>
  renderCheckbox("force", "Force, even after a compensation or an at-most-once activity");

function openForkDialog(run, api, eventId) {
  const sendMessage = createMessageSender();
  openDialog({
    title: `Fork from event ${eventId}`,
    description:
      "A new workflow continues from a copy of this history up to that event. This run does not change.",
    submitLabel: "Fork",
    fields: [renderField("New id", renderIdInput()), renderForceCheckbox()],
    async onSubmit({ id, force }) {
      const fork = (id) => api.post("/fork", { event_id: eventId, id, force: !!force });
      function forkWithSuffix(suffix) {
        const id = `${[...run.id].slice(0, 900).join("")}-fork-${suffix}`;
        // If this id is in use, an earlier request made the fork, and its reply was lost.
        const ignoreConflict = (error) =>
          error.name === "AlreadyStarted" ? { id } : Promise.reject(error);
        return fork(id).catch(ignoreConflict);
      }
      const request = id ? fork(id) : sendMessage([run.run_id, "fork", eventId], forkWithSuffix);
      location.hash = buildRunHref((await request).id);
    },
  });
}

export const renderForkButton = (run, api, eventId) =>
  !run.archived &&
  !isSchedule(run) &&
  renderOperatorButton("Fork from here", () => openForkDialog(run, api, eventId));

/** Renders the buttons that apply to the run in its current status. */
export function renderRunActions(run, api, refresh) {
  const renderHandlerButton = (text, handlerType) =>
    renderOperatorButton(text, () => openMessageDialog(handlerType, run, api, refresh));
  const queryButton = renderButton("Query", () => openMessageDialog("query", run, api, refresh));
  const renderPostButton = (text, path, successMessage) =>
    renderActionButton(text, () => api.post(path), successMessage, refresh);
  const renderConfirmButton = (text, { action, className, ...dialogOptions }) => {
    const onSubmit = async (values) => refresh(await action(values));
    const defaults = { submitLabel: text, isDestructive: className !== "primary", onSubmit };
    const onclick = () => openDialog({ ...defaults, ...dialogOptions });
    return renderOperatorButton(text, onclick, className);
  };
  if (!run.closed && isSchedule(run)) {
    return [
      run.status === "paused" && renderPostButton("Resume", "/resume", "Resumed."),
      h("a.button", { href: "#/schedules" }, "Manage on the Schedules page"),
    ];
  }
  if (!run.closed) {
    const isInBackoff = !!run.stuck || run.activities.some(({ state }) => state === "retrying");
    return [
      renderHandlerButton("Signal", "signal"),
      queryButton,
      renderHandlerButton("Update", "update"),
      run.status === "paused"
        ? renderPostButton("Resume", "/resume", "Resumed.")
        : renderPostButton("Pause", "/pause", "Paused."),
      renderConfirmButton("Cancel", {
        title: "Cancel this workflow?",
        description: "This requests cancellation. Its cleanup code runs before it closes.",
        submitLabel: "Cancel the workflow",
        action: () => api.post("/cancel"),
      }),
      renderConfirmButton("Terminate", {
        title: "Terminate this workflow?",
        description: "It closes immediately, without running its cleanup code.",
        fields: renderField("Reason", renderInput("reason")),
        action: ({ reason }) => api.post("/terminate", { reason: reason || null }),
      }),
      isInBackoff && renderPostButton("Retry now", "/retry-now", "Retrying."),
    ];
  }
  return [
    !run.archived && queryButton,
    !run.continued_as &&
      renderConfirmButton("Delete", {
        title: "Delete this run?",
        description: "This permanently deletes its history, and the runs that it continued from.",
        action: () => api.delete().then(() => (location.hash = "#/runs")),
      }),
    !run.archived &&
      !isSchedule(run) &&
      RETRYABLE_STATUSES.includes(run.status) &&
      renderConfirmButton("Retry", {
        title: "Retry from the failed step?",
        description: "A new run with the same id reuses the results of the completed activities.",
        className: "primary",
        fields: renderForceCheckbox(),
        async action({ force }) {
          await api.post("/retry", { force: !!force });
          location.hash = buildRunHref(run.id);
        },
      }),
  ];
}
