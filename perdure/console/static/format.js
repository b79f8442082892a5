// Formats numbers, durations, times and names as text.

// Each unit's suffix and its length in milliseconds.
const TIME_UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
];
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });

export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");
export const formatTime = (time) => TIME_FORMAT.format(new Date(time));

export function formatDuration(durationMs) {
  if (durationMs < 1000) return `${Math.max(0, Math.round(durationMs))} ms`;
  if (durationMs < 60_000) return `${Number((durationMs / 1000).toPrecision(3))} s`;
  const index = TIME_UNITS.findIndex(([, unitMs]) => durationMs >= unitMs);
  const [[majorUnit, majorMs], [minorUnit, minorMs]] = TIME_UNITS.slice(index);
  const major = `${Math.floor(durationMs / majorMs)}${majorUnit}`;
  const minorCount = Math.floor((durationMs % majorMs) / minorMs);
  return minorCount ? `${major} ${minorCount}${minorUnit}` : major;
}

export const formatRunDuration = (run) =>
  formatDuration(new Date(run.closed ?? Date.now()) - new Date(run.started));

export function formatRelativeTime(time) {
  const ageMs = Date.now() - new Date(time);
  const [unit, unitMs] = TIME_UNITS.find(([, lengthMs]) => Math.abs(ageMs) >= lengthMs) ?? [];
  const amount = `${Math.floor(Math.abs(ageMs) / unitMs)}${unit}`;
  return !unit ? "now" : ageMs > 0 ? `${amount} ago` : `in ${amount}`;
}
