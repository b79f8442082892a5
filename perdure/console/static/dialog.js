// Form controls and modal dialogs.

import { renderButton, showToast } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { parseJson } from "./json.js";

const MAX_EXAMPLE_DEPTH = 6;

export const renderField = (label, control, hint) =>
  h("div.field", h("label", h("span", label), control), hint && h("small", hint));

export const renderInput = (name, attributes) =>
  h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });

export const renderSearchInput = (name, label) =>
  renderInput(name, { type: "search", placeholder: label, "aria-label": label });

export const renderCheckbox = (name, label, attributes) =>
  h("label.checkbox", renderInput(name, { type: "checkbox", ...attributes }), label);

/** Each option is a value, or [value, text]. */
export function renderSelect(name, options, selectedValue) {
  const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    { name },
    entries.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text)),
  );
}

export const splitCommaList = (text) =>
  text
    .split(",")
    .map((item) => item.trim())
    .filter(Boolean);

/**
 * Opens a modal form, and returns its controls. It closes after `onSubmit(values, controls)`,
 * unless that throws or returns content to show. `controls.run` treats another task likewise.
 */
export function openDialog({ title, description, fields, submitLabel, isDestructive, onSubmit }) {
  const resultElement = h("div.dialog-result", { role: "status" });
  const errorElement = h("p.error-message", { role: "alert" });
  const submitButton = h("button", { class: isDestructive ? "danger" : "primary" }, submitLabel);
  const closeButton = renderButton("Close", () => dialog.close());
  closeButton.autofocus = !!isDestructive; // A repeated Enter then closes the dialog.
  const form = h(
    "form",
    h("h2", title),
    description && h("p.muted", description),
    fields,
    errorElement,
    resultElement,
    h("div.buttons", closeButton, submitButton),
  );
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  const show = (...content) => patchChildren(resultElement, content);
  const readValues = () => Object.fromEntries(new FormData(form));

  async function run(task) {
    if (submitButton.ariaDisabled === "true") return;
    submitButton.ariaDisabled = "true"; // Setting `disabled` would move the focus off the button.
    errorElement.textContent = "";
    show();
    try {
      const content = await task();
      if (content) show(content);
      else dialog.close();
    } catch (error) {
      show();
      errorElement.textContent = error.message;
      if (!dialog.open) showToast(error.message);
    } finally {
      submitButton.ariaDisabled = "false";
    }
  }

  const controls = { element: dialog, readValues, run, show };
  form.onsubmit = (event) => {
    event.preventDefault();
    run(() => onSubmit(readValues(), controls));
  };
  document.body.append(dialog);
  dialog.showModal();
  return controls;
}

/** A selector of a name in `schemas`, and a text area prefilled with example arguments for it. */
export function renderCallFields(label, fieldName, schemas) {
  const names = Object.keys(schemas);
  const nameControl = names.length
    ? renderSelect(fieldName, names)
    : renderInput(fieldName, { required: true });
  const textarea = h("textarea", { name: "args", rows: 6, spellcheck: "false" });
  const hint = h("span");
  nameControl.onchange = () => {
    const schema = schemas[nameControl.value];
    const parameters = schema?.prefixItems ?? [];
    const values = parameters
      .slice(0, schema?.minItems)
      .map((parameter) => buildExample(parameter, schema, 0));
    const indent = values.some((value) => value instanceof Object) ? 2 : 0;
    textarea.value = JSON.stringify(values, null, indent);
    const titles = parameters.map((parameter) => parameter.title).join(", ");
    hint.textContent = titles ? `A JSON array: ${titles}` : "A JSON array";
  };
  nameControl.onchange();
  return [renderField(label, nameControl), renderField("Arguments", textarea, hint)];
}

function buildExample(schema, rootSchema, depth) {
  if (!schema || depth > MAX_EXAMPLE_DEPTH) return null;
  const buildNested = (nestedSchema) => buildExample(nestedSchema, rootSchema, depth + 1);
  if (schema.$ref) return buildNested(rootSchema.$defs?.[schema.$ref.split("/").at(-1)]);
  if ("default" in schema) return schema.default;
  if (schema.enum) return schema.enum[0];
  if (schema.anyOf) return buildNested(schema.anyOf[0]);
  if (schema.type === "array") return schema.items?.$ref ? [buildNested(schema.items)] : [];
  if (schema.type === "object") {
    const properties = Object.entries(schema.properties ?? {});
    return Object.fromEntries(properties.map(([key, property]) => [key, buildNested(property)]));
  }
  return { string: "", integer: 0, number: 0, boolean: false }[schema.type] ?? null;
}

export function parseArguments(text) {
  let values;
  try {
    values = parseJson(text.trim() || "[]");
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`, { cause: error });
  }
  if (!Array.isArray(values)) {
    throw new Error(
      `The arguments must be an array such as [1, 2], got ${text.trim().slice(0, 40)}`,
    );
  }
  return values;
}
