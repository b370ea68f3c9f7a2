// The three answers at the top: is there enough capacity, who uses it, and where does time go?

const NOTABLE_LOSS = 0.01; // of the requests that deserved an answer
const SHORT_FROM = 0.5; // of the time with a call in the queue
const QUEUEING_FROM = 0.1;
const FLOOD_FROM = 10; // unanswered requests of one key, if they are also half of all requests
const KEY_TONES = ["accent", "tail", "count"];
const PLACES = {
  count: "counting",
  queue: "in the queue",
  model: "in the model",
  other: "in the gateway",
};

const verdict = (tone, headline) => ({ tone, headline });

function showVerdict(id, title, { tone, headline }, detail, ...figures) {
  show(
    byId(id),
    el("h2", "muted", title),
    el("p", `headline toned ${tone}`, headline),
    el("p", "muted grow", detail),
    ...figures,
  );
}

// The worst that is true.
function capacityVerdict({ health, gateway }, range) {
  const { answered, noRoom, timedOut, failed } = endingsOf(range);
  const unserved = noRoom + timedOut;
  const deserving = answered + unserved + failed;
  const out = health.replicas.filter((replica) => !replica.healthy).length;
  const queueing = share(range.queuedSeconds, range.seconds);
  if (health.status !== "ok") return verdict("bad", "No replica in service");
  if (share(Math.max(failed, unserved), deserving) >= NOTABLE_LOSS) {
    return verdict("bad", failed > unserved ? "Requests failed" : "Not keeping up");
  }
  if (out) return verdict("warn", `${out} of ${health.replicas.length} replicas out`);
  if (queueing >= SHORT_FROM) return verdict("warn", "Short of capacity");
  if (gateway.queue_depth) return verdict("warn", "Queueing now");
  if (queueing >= QUEUEING_FROM) return verdict("warn", "Queueing at times");
  if (!answered && !gateway.in_flight) return verdict("", "Idle");
  return verdict("good", "Keeping up");
}

function showCapacity(stats, range) {
  const endings = endingsOf(range);
  const parts = [
    { tone: "good", name: "answered", count: endings.answered },
    { tone: "other", name: "refused", count: endings.refused },
    { tone: "tail", name: "no room", count: endings.noRoom },
    { tone: "queue", name: "timed out or left", count: endings.timedOut },
    { tone: "bad", name: "failed", count: endings.failed },
  ];
  for (const part of parts) {
    part.text = whole(part.count);
    part.fraction = share(part.count, range.requests);
  }
  const busy = percent(busyShareOf(range));
  const queueing = percent(share(range.queuedSeconds, range.seconds));
  const outage = outageSecondsOf(range);
  const queued = stats.gateway.queue_depth;
  let detail = `Busy ${busy} of the time in service, with a queue in ${queueing}.`;
  if (queued) detail += ` ${counted(queued, "call")} queued now.`;
  if (outage) detail += ` A replica was out for ${age(outage)}.`;
  const entries = parts.filter((part) => part.count || part.name === "answered");
  const found = capacityVerdict(stats, range);
  showVerdict("capacity", "Capacity", found, detail, bar(parts), legend(entries));
}

// The key that was charged most, unless another floods the gateway with requests that get no
// answer. Those cost few tokens or none, so the bar then shows requests.
function showBusiest(keys, range) {
  const title = "Busiest key";
  const flooder = keys.find((key) => key.unanswered >= Math.max(FLOOD_FROM, range.requests / 2));
  const byRequests = Boolean(flooder) || !range.chargedTokens;
  const shareOf = (key) => (byRequests ? key.requestShare : key.tokenShare);
  const active = keys.filter((key) => key.requests || key.held);
  const ranked = active.toSorted((a, b) => shareOf(b) - shareOf(a));
  const first = flooder ?? ranked[0];
  if (!first) return showVerdict("busiest", title, verdict("", "Nobody"), "No key has called.");

  const facts = [counted(first.requests, "request")];
  if (first.unanswered) facts.push(`${whole(first.unanswered)} not answered`);
  facts.push(`${brief(first.tokens)} tokens`);
  if (first.held) facts.push(`${whole(first.held)} held now`);
  const parts = ranked.slice(0, KEY_TONES.length).map((key, rank) => ({
    tone: KEY_TONES[rank],
    name: keyLabel(key.name),
    text: percent(shareOf(key)),
    fraction: shareOf(key),
  }));
  parts[0].text += byRequests ? " of requests" : " of tokens";
  const found = verdict(flooder ? "warn" : "", keyLabel(first.name));
  showVerdict("busiest", title, found, `${facts.join(", ")}.`, bar(parts), legend(parts));
}

function showDelay({ admitted }) {
  const title = "Time for a request";
  if (!admitted.requests) {
    return showVerdict("delay", title, verdict("", MISSING), "No admitted request has ended.");
  }
  const mean = {};
  for (const name of [...PHASES, "total"]) {
    mean[`${name}_ms`] = admitted[`${name}_ms`] / admitted.requests;
  }
  const phases = phasesOf(mean);
  const [longest] = phases.toSorted((a, b) => b.fraction - a.fraction);
  const where = `${percent(longest.fraction)} ${PLACES[longest.name]}`;
  const found = verdict("", `${duration(mean.total_ms)}, ${where}`);
  const detail = `The mean of ${counted(admitted.requests, "admitted request")}.`;
  showVerdict("delay", title, found, detail, bar(phases), legend(phases));
}
