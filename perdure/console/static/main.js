// The entry point: routes the URL fragment to a page, and handles login and the theme.

import { getJson, logIn, logOut, setRefreshError, startPolling } from "./api.js";
import { renderBuildsPage, renderQueuesPage, renderWorkersPage } from "./cluster.js";
import { renderEmptyState, showToast } from "./components.js";
import { renderField, renderInput } from "./dialog.js";
import { h } from "./dom.js";
import { renderRunPage } from "./run.js";
import { renderRunsPage } from "./runs.js";
import { renderSchedulesPage } from "./schedules.js";

const THEME_STORAGE_KEY = "perdure.theme";
const PAGE_RENDERERS = new Map([
  ["runs", renderRunsPage],
  ["workers", renderWorkersPage],
  ["builds", renderBuildsPage],
  ["queues", renderQueuesPage],
  ["schedules", renderSchedulesPage],
]);

const mainElement = document.querySelector("main");
const namespaceElement = document.getElementById("namespace");
const actorElement = document.getElementById("actor");
const themeButton = document.getElementById("theme");
const logOutButton = document.getElementById("log-out");
let pageController = new AbortController(); // Aborts the current page's requests on navigation.

function showPage(title, renderPage) {
  pageController.abort();
  pageController = new AbortController();
  setRefreshError(null);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  document.title = `${title} · Perdure`;
  mainElement.replaceChildren(renderPage(pageController.signal));
  mainElement.focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function handleNavigation() {
  if (location.hash.startsWith("#token=")) {
    const token = location.hash.slice("#token=".length);
    history.replaceState(null, "", "#/runs");
    await logIn(token).catch(setRefreshError);
    namespaceElement.textContent = ""; // The role may have changed.
  }
  const [, pageName = "runs", encodedId, queryString] =
    location.hash.match(/^#\/(\w+)(?:\/([^?]+))?(\?.*)?/) ?? [];
  const query = new URLSearchParams(queryString);
  for (const link of document.querySelectorAll(".navbar nav a")) {
    link.ariaCurrent = link.hash === `#/${pageName}` ? "page" : null;
  }
  if (pageName === "runs" && encodedId) {
    // Unlike decodeURIComponent, URLSearchParams does not throw on a malformed escape.
    const idQuery = new URLSearchParams(`id=${encodedId.replace(/[+&]/g, encodeURIComponent)}`);
    const workflowId = idQuery.get("id");
    showPage(workflowId, (signal) => renderRunPage(workflowId, query, signal));
  } else {
    const renderPage =
      PAGE_RENDERERS.get(pageName) ?? (() => renderEmptyState("There is no such page."));
    showPage(pageName[0].toUpperCase() + pageName.slice(1), (signal) => renderPage(query, signal));
  }
  if (!namespaceElement.textContent) loadServerInfo(pageController.signal);
}

/** Repeats the request until it succeeds. */
function loadServerInfo(pageSignal) {
  const controller = new AbortController();
  startPolling(AbortSignal.any([pageSignal, controller.signal]), async () => {
    showServerInfo(await getJson("about", {}, pageSignal));
    controller.abort();
  });
}

function showServerInfo({ namespace, protected: isProtected, actor, role = "" }) {
  const actorText = actor === role ? actor : `${actor} (${role})`;
  namespaceElement.textContent = namespace;
  actorElement.textContent = isProtected ? actorText : "";
  document.body.dataset.role = role;
  logOutButton.hidden = !isProtected;
}

function showLoginPage() {
  const tokenInput = renderInput("token", {
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const errorElement = h("p.error-message", { role: "alert" });
  const onsubmit = (event) => {
    event.preventDefault();
    logIn(tokenInput.value).then(
      handleNavigation,
      (error) => (errorElement.textContent = error.message),
    );
  };
  showServerInfo({ namespace: "", protected: false });
  showPage("Log in", () =>
    h(
      "form.card.login",
      { onsubmit },
      h("h1", "Log in"),
      // Password managers need a username field.
      renderInput("user", { value: "perdure", autocomplete: "username", hidden: true }),
      renderField(
        "Token",
        tokenInput,
        "Your token's secret, or PERDURE_TOKEN. Under perdure dev, open the link it printed.",
      ),
      errorElement,
      h("button.primary", "Log in"),
    ),
  );
  tokenInput.focus();
}

function applyTheme() {
  const theme = localStorage.getItem(THEME_STORAGE_KEY);
  document.documentElement.style.colorScheme = theme ?? "";
  themeButton.textContent = `Theme: ${theme ?? "auto"}`;
}

themeButton.onclick = () => {
  const nextTheme = { null: "light", light: "dark" }[localStorage.getItem(THEME_STORAGE_KEY)];
  if (nextTheme) localStorage.setItem(THEME_STORAGE_KEY, nextTheme);
  else localStorage.removeItem(THEME_STORAGE_KEY);
  applyTheme();
};
logOutButton.onclick = () =>
  logOut().then(showLoginPage, (error) => {
    if (error.status !== 401) showToast(`You are still logged in: ${error.message}`);
  });
addEventListener("unauthorized", () => mainElement.querySelector(".login") || showLoginPage());
addEventListener("hashchange", handleNavigation);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  mainElement.querySelector("input[type=search]")?.focus();
});
applyTheme();
handleNavigation();
