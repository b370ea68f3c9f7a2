// The chosen range of time, summed from the gateway's one-second windows. The verdicts, the plots
// and the table of keys are all drawn from this one sum, so they cannot disagree.

const NO_KEY = "(none)";
const NO_ROOM_REASONS = ["seat_full", "key_backlog"];

const keyLabel = (name) => (name === NO_KEY ? "no valid key" : name);

function addCounts(totals, counts) {
  for (const [name, count] of Object.entries(counts)) totals[name] = (totals[name] ?? 0) + count;
}

function sumRange(allWindows, now, length) {
  const windows = allWindows.filter((each) => each.end > now - length);
  const range = {
    windows,
    now,
    length,
    seconds: sum(windows.map((each) => each.seconds)),
    queuedSeconds: sum(windows.filter((each) => each.peak_queue).map((each) => each.seconds)),
    chargedTokens: sum(windows.map((each) => each.charged_tokens)),
    outcomes: {},
    reasons: {},
    admitted: {},
    keys: new Map(), // no object, since a key may be named "constructor"
  };
  for (const each of windows) {
    addCounts(range.outcomes, each.outcomes);
    addCounts(range.reasons, each.reasons);
    addCounts(range.admitted, each.admitted);
    for (const [name, counts] of Object.entries(each.keys)) {
      if (!range.keys.has(name)) range.keys.set(name, {});
      addCounts(range.keys.get(name), counts);
    }
  }
  range.requests = sum(Object.values(range.outcomes));
  return range;
}

// How the requests ended. A caller who hangs up has usually run out of time, and one who sends
// too slowly says nothing about capacity.
function endingsOf({ outcomes, reasons }) {
  const noRoom = sum(NO_ROOM_REASONS.map((reason) => reasons[reason]));
  const slowSenders = reasons.slow_sender ?? 0;
  return {
    answered: outcomes.finished ?? 0,
    refused: sum([outcomes.refused, slowSenders]) - noRoom,
    noRoom,
    timedOut: sum([outcomes.timed_out, outcomes.abandoned]) - slowSenders,
    failed: outcomes.failed ?? 0,
  };
}

// The share of their time that replicas were busy while they were in service.
function busyShareOf({ windows }) {
  const replicas = windows.flatMap((each) => Object.values(each.replicas));
  const inService = replicas.filter((replica) => replica.healthy);
  const busy = sum(inService.map((replica) => replica.busy_seconds));
  const idle = sum(inService.map((replica) => replica.idle_seconds));
  return share(busy, busy + idle);
}

// The seconds in which some replica was out of service.
function outageSecondsOf({ windows }) {
  const hadOutage = (each) => Object.values(each.replicas).some((replica) => !replica.healthy);
  return sum(windows.filter(hadOutage).map((each) => each.seconds));
}

// Every key with what it did in the range, the heaviest first.
function keysOf(stats, range) {
  const present = new Map(Object.entries(stats.keys));
  const names = new Set([...present.keys(), ...range.keys.keys()]);
  const keys = [...names].map((name) => {
    const { requests = 0, unanswered = 0, charged_tokens: tokens = 0 } = range.keys.get(name) ?? {};
    return {
      name,
      requests,
      unanswered,
      tokens,
      tokenShare: share(tokens, range.chargedTokens),
      requestShare: share(requests, range.requests),
      held: present.get(name)?.in_flight ?? 0,
      figures: present.get(name), // missing for "no valid key"
    };
  });
  return keys.sort((a, b) => b.tokens - a.tokens || b.held - a.held || b.requests - a.requests);
}
