// What the page remembers of /stats, and showing it along with the gateway's health.

const KEPT_SECONDS = 900;

let latest = null; // { stats, seconds, received }

const secondsWanted = () =>
  latest ? Math.min(KEPT_SECONDS, Math.ceil(Math.abs(Date.now() - latest.received) / 1000) + 3) : KEPT_SECONDS;

function remember(stats) {
  const firstNew = stats.windows[0]?.end ?? Infinity;
  const older = (latest?.seconds ?? []).filter((second) => second.end < firstNew);
  latest = { stats, seconds: [...older, ...stats.windows].slice(-KEPT_SECONDS), received: Date.now() };
}

function showFigures() {
  byId("figures").hidden = !latest;
  if (!latest) return;
  const { stats, seconds } = latest;
  const keys = busiestFirst(stats);
  showCapacity(stats, seconds);
  showBusiest(keys, stats.gateway);
  showDelay(stats.slowest);
  showTotals(stats);
  showPlots(seconds, seconds.at(-1)?.end ?? stats.time, Number(byId("span").value));
  showKeys(keys);
  showReplicas(stats);
  showRequests(stats);
}

function showStatus(tone, status, notices) {
  byId("health").className = `pill ${tone}`;
  show(byId("health"), status);
  show(byId("notices"), ...notices.map((text) => el("p", `notice ${tone}`, text)));
  document.title = tone === "good" ? "seatgate" : `${status} · seatgate`;
}

function showHealth({ status, model, cap_tokens: cap, replicas, warnings }) {
  const down = replicas.filter((replica) => !replica.healthy);
  const notices = [
    ...down.map((replica) => `Replica ${replica.name} is out of service: ${replica.trouble}`),
    ...warnings.map((warning) => `Warning: ${warning}`),
  ];
  if (status !== "ok") showStatus("bad", "Unavailable", notices);
  else if (notices.length) showStatus("warn", "Degraded", notices);
  else showStatus("good", "Healthy", notices);
  show(byId("about"), `${model.name} · cap ${whole(cap)} tokens`);
  byId("figures").classList.remove("stale");
}

function showOutage(reply) {
  const since = latest ? ` The figures are from ${clock(latest.stats.time)}.` : "";
  showStatus("bad", "Unreachable", [`${problemOf(reply)} This page keeps trying.${since}`]);
  byId("figures").classList.add("stale");
}

const isPaused = () => byId("pause").ariaPressed === "true";

function setPaused(paused) {
  byId("pause").ariaPressed = String(paused);
}

function setUpMonitor() {
  setUpPlots();
  show(byId("phase-key"), legend(PHASES.map((phase) => [phase, phase, ""])));
  byId("span").onchange = byId("key-filter").oninput = showFigures;
  byId("pause").onclick = () => setPaused(!isPaused());
}
