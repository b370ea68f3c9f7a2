// Calls to the gateway. Paths are relative, so the page also works under a reverse proxy's prefix.

const KEY_ITEM = "seatgate-key";
const savedKey = () => sessionStorage.getItem(KEY_ITEM);

// Never throws: the status is 0 when no reply of the gateway's came, which includes a proxy's error page.
async function call(path, { key, ...options }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  try {
    const response = await fetch(path, { headers, cache: "no-store", redirect: "error", ...options });
    return { status: response.status, headers: response.headers, body: await response.json() };
  } catch {
    return { status: 0, body: {} };
  }
}

const get = (path, key) => call(path, { key, signal: AbortSignal.timeout(8000) });

function problemOf({ status, body }) {
  if (!status) return "The gateway does not answer. Check that it is running.";
  return `${status}: ${body.detail?.message ?? body.error ?? "unexpected reply"}`;
}
