// Gives a resent message the id of its first copy, so that it takes effect once.

// Session storage keeps an id through a reload, which is a common response to a lost reply.
const buildStorageKey = (message) => `perdure.message:${JSON.stringify(message)}`;

/** `crypto.randomUUID` is missing on a page that is served over plain HTTP. */
const generateId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (word) => word.toString(36)).join("");

/**
 * Returns a function that calls `send(id)` for a message, which is any JSON value. Equal messages
 * share an id within one sender, and also across senders until one of them has had a reply. The
 * response's `isResend` says that the id was already sent.
 */
export function createMessageSender() {
  const ids = new Map();
  return async (message, send) => {
    const key = buildStorageKey(message);
    const previousId = ids.get(key) ?? sessionStorage.getItem(key);
    const id = previousId ?? generateId();
    ids.set(key, id);
    sessionStorage.setItem(key, id);
    const response = await send(id).catch((error) => {
      if (error.status === 422) sessionStorage.removeItem(key); // It was rejected, or it failed.
      throw error;
    });
    sessionStorage.removeItem(key);
    return { ...response, isResend: !!previousId };
  };
}
