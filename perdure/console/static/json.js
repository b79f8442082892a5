// Parses JSON so that `JSON.stringify` reproduces each number's text and each object's key order.

// JavaScript sorts an object's integer keys, so these get a "#" prefix during parsing. Keys such as
// "#1" get one too, to stay distinct. In valid JSON, this pattern cannot match inside a string.
const INTEGER_KEY_START = /[{,]\s*"(?=#*\d+"\s*:)/g;
const PREFIXED_KEY = /^#+\d+$/;

/** A number, such as 1.0 or 2^63 + 1, that JavaScript would write differently. */
class ExactNumber extends Number {
  #source;

  constructor(source) {
    super(source);
    this.#source = source;
  }

  toJSON() {
    return JSON.rawJSON(this.#source);
  }
}

function restoreKeys(object) {
  if (!Object.keys(object).some((key) => PREFIXED_KEY.test(key))) return object;
  const entries = Object.entries(object).map(([key, value]) => [
    PREFIXED_KEY.test(key) ? key.slice(1) : key,
    value,
  ]);
  return new Proxy(Object.fromEntries(entries), { ownKeys: () => entries.map(([key]) => key) });
}

function reviveValue(_key, value, { source }) {
  if (typeof value === "number") return String(value) === source ? value : new ExactNumber(source);
  return value instanceof Object && !Array.isArray(value) ? restoreKeys(value) : value;
}

export function parseJson(text) {
  try {
    return JSON.parse(text.replace(INTEGER_KEY_START, "$&#"), reviveValue);
  } catch (error) {
    JSON.parse(text); // Throws a syntax error with its position in the unmodified text.
    throw error;
  }
}
