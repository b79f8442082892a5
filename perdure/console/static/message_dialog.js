// The dialog that sends a signal, a query or an update.

import { renderJson, showToast } from "./components.js";
import { openDialog, parseArguments, renderCallFields } from "./dialog.js";
import { h } from "./dom.js";
import { createMessageSender } from "./message_ids.js";
import { fetchWorkflowTypes } from "./start_dialog.js";

const HANDLER_SCHEMA_KEYS = { signal: "signals", query: "queries", update: "updates" };
const RESEND_NOTE = "This repeated an earlier attempt, and the two take effect once.";

/** Says why an update has no result yet, until `signal` aborts. */
async function showWaitReason(api, dialog, signal) {
  dialog.show(h("p.muted", "Waiting for the result…"));
  const run = await api.get("").catch(() => null); // The update's own request reports any error.
  if (run?.status !== "paused" || signal.aborted) return;
  const text = "The run is paused, so the update is waiting. It is delivered when the run resumes.";
  dialog.show(h("p", text, " You can close this dialog."));
}

/** `handlerType` is "signal", "query" or "update". */
export async function openMessageDialog(handlerType, run, api, refresh) {
  const schemas = (await fetchWorkflowTypes())[run.type]?.[HANDLER_SCHEMA_KEYS[handlerType]] ?? {};
  const sendMessage = createMessageSender();
  const sendOnce = (body) =>
    sendMessage([run.id, handlerType, body], (id) => api.post(`/${handlerType}`, { ...body, id }));
  const senders = {
    query: async (body) => renderJson((await api.post("/query", body)).result),
    async signal(body) {
      const { isResend } = await sendOnce(body);
      showToast(`The signal is committed. ${isResend ? RESEND_NOTE : ""}`);
    },
    async update(body, dialog) {
      const waitController = new AbortController();
      showWaitReason(api, dialog, waitController.signal);
      const { result, isResend } = await sendOnce(body).finally(() => waitController.abort());
      if (!dialog.element.open) showToast(`The update ${body.name} has completed.`);
      return [renderJson(result), isResend && h("small.muted", RESEND_NOTE)];
    },
  };
  openDialog({
    title: `Send ${handlerType === "update" ? "an" : "a"} ${handlerType}`,
    description:
      handlerType === "update" &&
      "This dialog applies an update once, however often you send it. To repeat one, reopen it.",
    submitLabel: "Send",
    fields: renderCallFields("Name", "name", schemas),
    onSubmit: ({ name, args }, dialog) =>
      senders[handlerType]({ name, args: parseArguments(args) }, dialog).finally(refresh),
  });
}
