// Derives a span's state and phases from the span and from its run's description.

/**
 * Returns a span's state and its phases, each [name, startMs, endMs]. The history does not record
 * an open activity's attempts, so those come from the run's description.
 */
export function computeSpanStatus(span, run) {
  // The description can be older than the span, and still list an activity that has closed.
  const openActivities = span.state === "open" ? run.activities : [];
  const pendingActivity = openActivities.find((activity) => activity.event_id === span.event_id);
  // A child that has a status of its own can outlive the run.
  const endMs = span.closed_ms ?? (run.closed && !span.status ? +new Date(run.closed) : Date.now());
  const startMs = Math.min(span.started_ms ?? endMs, endMs);
  const attempts = pendingActivity?.attempt ?? span.attempts;
  let lastAttemptMs = span.last_attempt_ms ?? startMs;
  if (pendingActivity && attempts > 1) {
    lastAttemptMs = pendingActivity.started ? +new Date(pendingActivity.started) : endMs;
  }
  lastAttemptMs = Math.min(Math.max(lastAttemptMs, startMs), endMs);
  let state = span.state;
  if (state === "open") {
    if (span.kind === "child") state = span.status ?? (span.run_id ? "deleted" : "queued");
    else if (run.closed) state = "unfinished";
    else state = pendingActivity?.state ?? (span.started_ms ? "running" : "queued");
  }
  const phases = [
    ["queued", span.opened_ms, startMs],
    ["earlier-attempts", startMs, lastAttemptMs],
    ["last-attempt", lastAttemptMs, endMs],
  ];
  const isInstant = span.closed_event_id === span.event_id;
  return { state, attempts, pendingActivity, phases, endMs, isInstant };
}
