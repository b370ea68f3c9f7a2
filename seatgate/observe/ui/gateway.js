// Calls to the gateway. Paths are relative, so the page also works under a reverse proxy's prefix.

const KEY_ITEM = "seatgate-key";
const GET_TIMEOUT_MS = 8000;
const NO_ANSWER = "The gateway does not answer. Check that it is running.";
const UNKNOWN_KEY = "The gateway does not accept this key. It is mistyped, expired or revoked.";

const savedKey = () => sessionStorage.getItem(KEY_ITEM);

// A browser refuses to send other characters in a header.
const couldBeKey = (text) => /^[ -~]+$/.test(text);

// Never throws. The status is 0 when no JSON came, which includes a proxy's error page.
async function call(path, key, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    const request = { headers, cache: "no-store", redirect: "error", ...options };
    const response = await fetch(path, request);
    return { status: response.status, headers: response.headers, body: await response.json() };
  } catch {
    return { status: 0, body: {} };
  }
}

const get = (path, key) => call(path, key, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });

// The gateway's two forms of error as one. `place` is a path into the request's JSON.
function refusalOf({ body }) {
  if (Array.isArray(body.detail)) {
    const [{ type, msg, loc }] = body.detail;
    return { reason: type, message: msg, place: loc.slice(1) };
  }
  return { reason: body.detail?.error_type, message: body.detail?.message ?? "", place: [] };
}
