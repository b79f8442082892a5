// The dialog that starts a workflow.

import { getJson, postJson } from "./api.js";
import { buildRunHref, GRAPH_TYPE } from "./components.js";
import {
  openDialog,
  parseArguments,
  renderCallFields,
  renderField,
  renderInput,
  splitCommaList,
} from "./dialog.js";
import { h } from "./dom.js";
import { createMessageSender } from "./message_ids.js";

const GRAPH_ARGUMENTS_SCHEMA = { prefixItems: [{ title: "graph", type: "object" }] };

export const renderIdInput = () => renderInput("id", { placeholder: "Generated if empty" });

export const fetchWorkflowTypes = () =>
  getJson("workflows").then(
    ({ workflows }) => workflows,
    () => ({}),
  );

export async function renderWorkflowFields(extraSchemas) {
  const types = Object.entries(await fetchWorkflowTypes());
  const schemas = Object.fromEntries(types.map(([name, type]) => [name, type.arguments]));
  return renderCallFields("Workflow", "workflow", { ...schemas, ...extraSchemas });
}

export async function openStartDialog() {
  const sendMessage = createMessageSender();
  openDialog({
    title: "Start a workflow",
    submitLabel: "Start",
    fields: [
      await renderWorkflowFields({ [GRAPH_TYPE]: GRAPH_ARGUMENTS_SCHEMA }),
      renderField("Id", renderIdInput()),
      h(
        "div.field-row",
        renderField("Tags", renderInput("tags")),
        renderField("Queue", renderInput("queue")),
      ),
    ],
    async onSubmit({ workflow, args, id, tags, queue }) {
      const options = { tags: splitCommaList(tags), queue: queue || null };
      const body = { workflow, args: parseArguments(args), ...options };
      const startWithSuffix = (suffix) =>
        postJson("runs", { ...body, id: `${workflow}-${suffix}`, if_exists: "attach" });
      const request = id ? postJson("runs", { ...body, id }) : sendMessage(body, startWithSuffix);
      location.hash = buildRunHref((await request).id);
    },
  });
}
