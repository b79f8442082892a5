// The workers, builds and queues pages.

import { getJson, startPolling } from "./api.js";
import { renderBadge, renderEmptyState, renderTable } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { formatDuration, formatNumber } from "./format.js";

const formatType = ({ name, version }) => (version ? `${name} ${version}` : name);

/** `resource` is both the API path and the key of the rows in its response. */
function renderTablePage(title, resource, signal, columns, emptyMessage) {
  const content = h("div");
  startPolling(signal, async () => {
    const rows = (await getJson(resource, {}, signal))[resource];
    patchChildren(
      content,
      rows.length ? renderTable(title, columns, rows) : renderEmptyState(emptyMessage),
    );
  });
  return h("div", h("div.heading", h("h1", title)), content);
}

function renderRoutes(worker) {
  const routes = worker.serving.map(([, queue, name, version]) => ({ queue, name, version }));
  const userRoutes = routes.filter((route) => !route.name.startsWith("perdure."));
  return [...Map.groupBy(userRoutes, (route) => route.queue)].map(([queue, types]) =>
    h("div", h("span.tag", queue), " ", types.map(formatType).join(", ")),
  );
}

export function renderWorkersPage(_query, signal) {
  const renderState = ({ state }) =>
    renderBadge(state === "serving" ? "completed" : "paused", state);
  const formatSlots = ({ running, slots }) => `${formatNumber(running)} / ${formatNumber(slots)}`;
  const columns = [
    ["State", renderState, "narrow-column"],
    ["Name", (worker) => h("span", { title: worker.address }, worker.name)],
    ["Role", (worker) => worker.role],
    ["Build", (worker) => worker.build_id],
    ["Serves", renderRoutes, "wide-column"],
    ["Busy", formatSlots, "numeric"],
  ];
  return renderTablePage("Workers", "workers", signal, columns, "No live deciders or workers.");
}

export function renderBuildsPage(_query, signal) {
  const countMembers = (role) => (build) =>
    formatNumber(build.members.filter((member) => member.role === role).length);
  const renderState = (build) => {
    if (!build.members.length) return renderBadge("failed", "missing");
    return build.open_run_count
      ? renderBadge("running", "needed")
      : renderBadge("completed", "not needed");
  };
  const columns = [
    ["State", renderState, "narrow-column"],
    ["Build", (build) => build.id, "wide-column"],
    ["Deciders", countMembers("decider"), "numeric"],
    ["Workers", countMembers("worker"), "numeric"],
    ["Open runs that need it", (build) => formatNumber(build.open_run_count), "numeric"],
  ];
  return renderTablePage("Builds", "builds", signal, columns, "No live builds.");
}

export function renderQueuesPage(_query, signal) {
  const formatOldestAge = ({ oldest }) => oldest && formatDuration(Date.now() - new Date(oldest));
  const renderWorkerCount = ({ workers }) =>
    workers ? formatNumber(workers) : renderBadge("failed", "none");
  const columns = [
    ["Queue", ({ queue, domain }) => (domain ? `${queue} (${domain})` : queue)],
    ["Kind", (queue) => queue.kind],
    ["Type", formatType, "wide-column"],
    ["Waiting", (queue) => formatNumber(queue.waiting), "numeric"],
    ["Oldest", formatOldestAge, "numeric"],
    ["Running", (queue) => formatNumber(queue.running), "numeric"],
    ["Workers", renderWorkerCount, "numeric"],
  ];
  return renderTablePage("Queues", "queues", signal, columns, "No task is waiting or running.");
}
