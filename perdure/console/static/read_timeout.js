// Aborts a read that stalls. On a connection that drops packets, `fetch` alone would wait forever.

const MIN_TIMEOUT_MS = 10_000;
const MAX_TIMEOUT_MS = 60_000;

// Twice the duration of the latest request to each path, so that a slow route can still respond.
const timeoutsByPath = new Map();

/** Like `fetch`, but fails with a `TimeoutError` if the headers or any chunk of the body is late. */
export async function fetchWithTimeout(url, options) {
  const [path] = url.split("?");
  const timeoutMs = Math.min(MAX_TIMEOUT_MS, timeoutsByPath.get(path) ?? MIN_TIMEOUT_MS);
  const controller = new AbortController();
  const message = `the server sent nothing for ${Math.round(timeoutMs / 1000)} s`;
  const startMs = performance.now();
  let timer;
  const stopTimer = () => clearTimeout(timer);
  const restartTimer = () => {
    stopTimer();
    timer = setTimeout(
      () => controller.abort(new DOMException(message, "TimeoutError")),
      timeoutMs,
    );
  };
  restartTimer();
  try {
    const signal = AbortSignal.any([controller.signal, options.signal].filter(Boolean));
    const response = await fetch(url, { ...options, signal });
    const bodyCopy = response.clone().body;
    bodyCopy?.pipeTo(new WritableStream({ write: restartTimer })).then(stopTimer, stopTimer);
    return response;
  } catch (error) {
    stopTimer();
    throw error;
  } finally {
    timeoutsByPath.set(path, Math.max(MIN_TIMEOUT_MS, 2 * (performance.now() - startMs)));
  }
}
