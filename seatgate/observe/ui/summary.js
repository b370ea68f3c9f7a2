// The three answers at the top: is the seat idle or short, who fills it, and where the slowest request's time went.

const RECENT_SECONDS = 20;
const IDLE_BELOW = 0.05; // of the time with a call in flight
const SHORT_FROM = 0.5; // of the seconds with a call in the queue

function showAnswer(id, title, [tone, headline], detail, ...rest) {
  const heading = el("h2", "muted", title);
  show(byId(id), heading, el("p", `headline toned ${tone}`, headline), el("p", "muted grow", detail), ...rest);
}

function capacityVerdict({ health, gateway }, busy, queueing) {
  if (health.status !== "ok") return ["bad", "No replica in service"];
  if (queueing >= SHORT_FROM) return ["warn", gateway.queue_depth ? "Short of capacity" : "Queue just cleared"];
  if (gateway.queue_depth) return ["warn", "Queueing"];
  return busy < IDLE_BELOW && !gateway.in_flight ? ["", "Idle"] : ["good", "Keeping up"];
}

function showCapacity(stats, seconds) {
  const recent = seconds.filter((second) => second.end > stats.time - RECENT_SECONDS);
  const covered = sum(recent.map((second) => second.seconds));
  const mean = (valueOf) => (covered ? sum(recent.map((second) => valueOf(second) * second.seconds)) / covered : null);
  const busy = mean(busyShare);
  const queueing = mean((second) => second.peak_queue > 0);
  const replicas = Object.values(stats.replicas);
  const calls = sum(replicas.map((replica) => replica.in_flight));
  const slots = sum(replicas.map((replica) => (replica.healthy ? replica.max_calls : 0)));
  const queued = stats.gateway.queue_depth;
  const scale = Math.max(slots, calls + queued);
  showAnswer(
    "capacity",
    "Capacity",
    capacityVerdict(stats, busy, queueing),
    `Busy for ${percent(busy)} of the last ${whole(covered)} s, with a queue in ${percent(queueing)}`,
    bar("Calls in flight and queued", ["model", share(calls, scale)], ["queue", share(queued, scale)]),
    legend([["model", "calls in flight", `${calls} of ${slots}`], ["queue", "queued", whole(queued)]]),
  );
}

function showBusiest(keys, gateway) {
  const leaders = keys.slice(0, 3).filter((key) => key.load);
  if (!leaders.length) return showAnswer("busiest", "Busiest key", ["", "Nobody"], "No key called in the last minute");
  const [first] = leaders;
  const held = first.in_flight ? `; ${whole(first.in_flight)} of the ${whole(gateway.in_flight)} held now` : "";
  const parts = leaders.map((key, rank) => [["accent", "tail", "count"][rank], key]);
  showAnswer(
    "busiest",
    "Busiest key",
    ["", first.name],
    `${rate(first.requests_per_second)} requests a second${held}`,
    bar("Share of the last minute's tokens", ...parts.map(([tone, key]) => [tone, key.tokenShare])),
    legend(parts.map(([tone, key], rank) => [tone, key.name, percent(key.tokenShare) + (rank ? "" : " of tokens")])),
  );
}

function showDelay([slowest]) {
  const title = "Slowest request in 15 minutes";
  if (!slowest) return showAnswer("delay", title, ["", "None"], "No request ended in that time");
  const places = { count: "counting", queue: "in the queue", model: "in the model", other: "in the gateway" };
  const [phase, ms] = longestPhase(slowest);
  showAnswer(
    "delay",
    title,
    ["", `${duration(slowest.total_ms)}, ${percent(share(ms, slowest.total_ms))} ${places[phase]}`],
    `${slowest.key ?? "No valid key"} at ${clock(slowest.time)}, ${slowest.reason ?? "answered"}`,
    phaseBar(slowest),
    phaseLegend(slowest),
  );
}

function showTotals({ gateway, uptime_seconds: uptime }) {
  const counts = {
    answered: gateway.completed,
    refused: refusedCount(gateway),
    failed: gateway.failed,
    "timed out": gateway.timed_out,
    abandoned: gateway.abandoned,
  };
  const listed = Object.entries(counts).map(([name, count]) => `${whole(count)} ${name}`);
  show(byId("totals"), `Up ${age(uptime)}: ${listed.join(" · ")}`);
}
