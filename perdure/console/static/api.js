// Calls the HTTP API, and polls it to keep pages up to date.

import { parseJson } from "./json.js";
import { fetchWithTimeout } from "./read_timeout.js";

const SESSION_STORAGE_KEY = "perdure.session";
const MIN_POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 30_000;

class ApiError extends Error {
  constructor(status, { error, message, position }) {
    super(message);
    this.status = status;
    this.name = error;
    this.position = position;
  }
}

export function buildQueryString(parameters) {
  const query = new URLSearchParams();
  for (const [name, values] of Object.entries(parameters)) {
    for (const value of [values].flat())
      if (value != null && value !== "") query.append(name, value);
  }
  return query.size ? `?${query}` : "";
}

/** Returns a successful response with its body unread, or throws an `ApiError`. */
async function fetchResponse(method, path, { query = {}, body, signal } = {}) {
  const session = localStorage.getItem(SESSION_STORAGE_KEY);
  const headers = { "Content-Type": "application/json" };
  if (session) headers.Authorization = `Bearer ${session}`;
  const options = { method, headers, signal, body: JSON.stringify(body) };
  const send = method === "GET" ? fetchWithTimeout : fetch;
  const response = await send(`api/${path}${buildQueryString(query)}`, options);
  if (response.ok) return response;
  const data = await readJsonBody(response);
  if (response.status === 401 && path !== "login") dispatchEvent(new Event("unauthorized"));
  throw new ApiError(response.status, data ?? { error: "Error", message: response.statusText });
}

async function readJsonBody(response) {
  const isJson = response.headers.get("Content-Type") === "application/json";
  return isJson ? parseJson(await response.text()) : null;
}

export const sendRequest = (...parameters) => fetchResponse(...parameters).then(readJsonBody);
export const getJson = (path, query, signal) => sendRequest("GET", path, { query, signal });
export const postJson = (path, body = {}) => sendRequest("POST", path, { body });

/** Returns a client for one run's routes. The id goes in the query string, where ".." is safe. */
export function createRunApi(workflowId, runId, signal) {
  const query = { id: workflowId, run_id: runId };
  return {
    get: (path, extraQuery, requestSignal = signal) =>
      getJson(`runs/-${path}`, { ...query, ...extraQuery }, requestSignal),
    signal,
    open: (path, extraQuery, signal) =>
      fetchResponse("GET", `runs/-${path}`, { query: { ...query, ...extraQuery }, signal }),
    post: (path, body = {}) => sendRequest("POST", `runs/-${path}`, { query, body }),
    delete: () => sendRequest("DELETE", "runs/-", { query }),
  };
}

export async function logIn(token) {
  localStorage.setItem(SESSION_STORAGE_KEY, (await postJson("login", { token })).session);
}

/** Keeps the session if the server has not ended it, so that the user can try again. */
export async function logOut() {
  await postJson("logout");
  localStorage.removeItem(SESSION_STORAGE_KEY);
  sessionStorage.clear();
}

/** Shows `error` in the banner above the page. `null` clears the banner. */
export function setRefreshError(error) {
  if (error?.name === "AbortError" || error?.status === 401) return;
  const text = error instanceof ApiError ? error.message : `Cannot refresh: ${error?.message}`;
  document.getElementById("refresh-error").textContent = error ? text : "";
}

/**
 * Calls `refresh` repeatedly while the page is visible, less often if it is slow, until `signal`
 * aborts. Returns a function that requests an immediate refresh.
 */
export function startPolling(signal, refresh) {
  let cancelSleep = () => {};
  let isRefreshRequested = true;
  (async () => {
    while (!signal.aborted) {
      const startMs = performance.now();
      let elapsedMs = 0; // Stays 0 after an error, since an outage says nothing about the load.
      if (isRefreshRequested || !document.hidden) {
        isRefreshRequested = false;
        try {
          await refresh();
          elapsedMs = performance.now() - startMs;
          setRefreshError(null);
        } catch (error) {
          setRefreshError(error);
        }
      }
      await new Promise((resolve) => {
        cancelSleep = resolve;
        const intervalMs = Math.min(MAX_POLL_INTERVAL_MS, MIN_POLL_INTERVAL_MS + 5 * elapsedMs);
        setTimeout(resolve, isRefreshRequested ? 0 : intervalMs);
      });
    }
  })();
  return () => {
    isRefreshRequested = true;
    cancelSleep();
  };
}
