// The dialog that repairs many runs. It applies an action only to the runs of its dry run.

import { postJson } from "./api.js";
import {
  downloadJson,
  renderButton,
  renderOperatorButton,
  renderRunLink,
  renderTable,
  showToast,
} from "./components.js";
import { openDialog, renderCheckbox, renderField, renderSelect } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, formatIdentifier, formatNumber } from "./format.js";
import { renderForceCheckbox } from "./run_actions.js";

const MAX_LISTED_REPAIRS = 200;
const RUNS_PER_REQUEST = 500;
const ACTION_OPTIONS = [
  ["retry", "Retry from the failed step"],
  ["retry_now", "Retry now"],
  ["pause", "Pause"],
  ["resume", "Resume"],
  ["cancel", "Cancel"],
  ["terminate", "Terminate"],
];
const DEFAULT_ACTIONS = {
  paused: "resume",
  stuck: "retry_now",
  retrying: "retry_now",
  running: "pause",
};
// The verb and the consequence of each action that needs its own confirmation.
const WARNINGS = {
  cancel: ["Cancel", "They close after their cleanup code has run."],
  terminate: ["Terminate", "They close immediately, without running their cleanup code."],
  forcedRetry: ["Force a retry of", "A step that must not run twice may run again."],
};

const isApplicable = (repair) => repair.done || repair.note.startsWith("would ");

function renderReport(verb, repairs) {
  const skippedFirst = repairs.toSorted((a, b) => isApplicable(a) - isApplicable(b));
  const applicableCount = formatNumber(repairs.filter(isApplicable).length);
  const columns = [
    ["Id", (repair) => renderRunLink(repair.id)],
    ["Outcome", (repair) => repair.note],
  ];
  const download = () => downloadJson("repairs.json", [JSON.stringify(repairs, null, 2)]);
  return [
    h("p", h("strong", `${verb} to ${applicableCount} of ${formatCount(repairs.length, "run")}.`)),
    repairs.length > 0 &&
      renderTable("Repairs", columns, skippedFirst.slice(0, MAX_LISTED_REPAIRS)),
    repairs.length > MAX_LISTED_REPAIRS &&
      renderButton(`Download all ${formatNumber(repairs.length)} outcomes`, download, "borderless"),
  ];
}

/** The plan lists parents before children, so its parts are applied one at a time. */
async function applyPlan(options, plan, dialog) {
  const results = [];
  while (results.length < plan.length) {
    const progress = `${formatNumber(results.length)} of ${formatNumber(plan.length)}`;
    dialog.show(h("p", `Applying: ${progress}`));
    const part = plan.slice(results.length, results.length + RUNS_PER_REQUEST);
    const body = { ...options, plan: part, dry_run: false };
    results.push(...(await postJson("repairs", body)).repairs);
  }
  if (!dialog.element.open) showToast("The bulk repair has finished.");
  return renderReport("Applied", results);
}

/** This is not a submit button, so Enter in the form only repeats the dry run. */
function renderApplyButton(options, plan, dialog, refresh) {
  const runCount = formatCount(plan.length, "run");
  const apply = () => void dialog.run(() => applyPlan(options, plan, dialog).finally(refresh));
  const isForcedRetry = options.action === "retry" && options.force;
  const [verb, consequence] = WARNINGS[isForcedRetry ? "forcedRetry" : options.action] ?? [];
  const confirm = () =>
    openDialog({
      title: `${verb} ${runCount}?`,
      description: consequence,
      fields: renderCheckbox("confirmed", "I have checked the dry run", { required: true }),
      submitLabel: `${verb} ${runCount}`,
      isDestructive: true,
      onSubmit: apply,
    });
  const [onclick, className] = verb ? [confirm, "danger"] : [apply, "primary"];
  return h("div.buttons", renderOperatorButton(`Apply to ${runCount}`, onclick, className));
}

export function openBulkRepairDialog(filters, statusTab, refresh) {
  const activeFilters = Object.entries({ ...filters, retrying: statusTab === "retrying" }).filter(
    ([, value]) => value === true || value?.length,
  );
  const filterTexts = activeFilters.map(([name, value]) =>
    value === true ? name : `${formatIdentifier(name)} ${value}`,
  );
  let changeCount = 0;
  const dialog = openDialog({
    title: "Repair in bulk",
    description: activeFilters.length
      ? `Every run that matches the filter: ${filterTexts.join(", ")}.`
      : "Every run that the action applies to.",
    submitLabel: "Dry run",
    fields: [
      renderField("Action", renderSelect("action", ACTION_OPTIONS, DEFAULT_ACTIONS[statusTab])),
      renderForceCheckbox(),
    ],
    async onSubmit({ action, force }) {
      const [options, previousChangeCount] = [{ action, force: !!force }, changeCount];
      const body = { ...Object.fromEntries(activeFilters), ...options, dry_run: true };
      const { repairs } = await postJson("repairs", body);
      if (changeCount !== previousChangeCount) return []; // The form shows other options by now.
      const plan = repairs.filter(isApplicable);
      return [
        renderReport("Would apply", repairs),
        plan.length > 0 && renderApplyButton(options, plan, dialog, refresh),
      ];
    },
  });
  dialog.element.onchange = () => {
    changeCount++;
    dialog.show();
  };
}
