// The Monitor view: what the page remembers of /stats, and how fresh that is.

const KEPT_SECONDS = 900;
const OVERLAP_SECONDS = 3;
const CURRENT_MS = 10_000;

let latest = null; // { stats, windows, received }

const isPaused = () => byId("pause").ariaPressed === "true";

// Only the windows that the page does not have yet.
function windowsWanted() {
  if (!latest) return KEPT_SECONDS;
  const missed = Math.ceil(Math.abs(Date.now() - latest.received) / 1000);
  return Math.min(KEPT_SECONDS, missed + OVERLAP_SECONDS);
}

function remember(stats) {
  const firstNew = stats.windows[0]?.end ?? Infinity;
  const older = (latest?.windows ?? []).filter((each) => each.end < firstNew);
  const windows = [...older, ...stats.windows].slice(-KEPT_SECONDS);
  latest = { stats, windows, received: Date.now() };
}

function showFigures() {
  byId("figures").hidden = !latest;
  if (!latest) return;
  const { stats, windows } = latest;
  const now = windows.at(-1)?.end ?? stats.time;
  const range = sumRange(windows, now, Number(byId("range").value));
  const keys = keysOf(stats, range);
  showCapacity(stats, range);
  showBusiest(keys, range);
  showDelay(range);
  showPlots(range);
  showKeys(keys);
  showReplicas(stats);
  showReasons(range);
  showTotals(stats);
  showFreshness();
}

function showTotals({ gateway, uptime_seconds: uptime }) {
  const counts = {
    answered: gateway.completed,
    refused: sum(Object.values(gateway.refused)),
    failed: gateway.failed,
    "timed out": gateway.timed_out,
    abandoned: gateway.abandoned,
  };
  const listed = Object.entries(counts).map(([name, count]) => `${whole(count)}\u00a0${name}`);
  show(byId("totals"), `Up ${age(uptime)}: ${listed.join(" · ")}`);
}

// Figures that have stopped moving say so, and say when they were true.
function showFreshness() {
  if (!latest) return;
  const isOld = isPaused() || isUnreachable() || Date.now() - latest.received > CURRENT_MS;
  byId("figures").classList.toggle("old", isOld);
  byId("as-of").className = isOld ? "grow toned warn" : "grow muted";
  const state = isPaused() ? "Paused" : "Not current";
  const from = `${state}: these figures are from ${dateAndTime(latest.stats.time)}`;
  show(byId("as-of"), isOld ? from : "Live");
}

function setPaused(paused) {
  byId("pause").ariaPressed = String(paused);
}

function takeStats(stats) {
  if (isPaused()) return; // since this was asked for
  remember(stats);
  showFigures();
  followRequests();
}

function resetMonitor() {
  latest = null;
  setPaused(false);
  resetRequests();
  showFigures();
}

function setUpMonitor(poll) {
  setUpPlots();
  setUpRequests();
  byId("key-filter").oninput = showFigures;
  byId("range").onchange = () => {
    showFigures();
    searchRequests();
  };
  byId("pause").onclick = () => {
    setPaused(!isPaused());
    if (isPaused()) showFreshness();
    else poll();
  };
}
