// The tables of keys, replicas and single requests.

const KEYS_SHOWN = 12;

const named = (figuresByName) => Object.entries(figuresByName).map(([name, figures]) => ({ ...figures, name }));
const refusedCount = (figures) => sum(Object.values(figures.refused));
const flagged = (tone, count) => el("span", count ? `toned ${tone}` : "muted", whole(count));
const titled = (node, title) => Object.assign(node, { title });
const keyName = (name) => (name === null ? el("span", "muted", "no valid key") : titled(el("b", "", name), name));

// Each column is [heading, the cell of one row, class].
function table(columns, rows, whenEmpty) {
  if (!rows.length) return el("p", "empty", whenEmpty);
  const head = el("tr", "", ...columns.map(([heading, , className]) => el("th", className, heading)));
  const line = (row) => el("tr", "", ...columns.map(([, cell, className]) => el("td", className, cell(row))));
  return el("table", "", el("thead", "", head), el("tbody", "", ...rows.map(line)));
}

function refusedCell(figures) {
  const reasons = Object.entries(figures.refused).map(([reason, count]) => `${reason}: ${whole(count)}`);
  return titled(flagged("warn", refusedCount(figures)), reasons.join("\n"));
}

const FIGURE_COLUMNS = [
  ["Queued", (row) => flagged("warn", row.queue_depth)],
  ["Req/s", (row) => rate(row.requests_per_second)],
  ["Tokens/s", (row) => brief(row.tokens_per_second)],
  ...["p50", "p95", "p99"].map((rank) => [rank, (row) => duration(row.latency_ms[rank])]),
  ["Answered", (row) => whole(row.completed)],
  ["Refused", refusedCell],
  ["Failed", (row) => flagged("bad", row.failed)],
  ["Timed out", (row) => flagged("bad", row.timed_out)],
  ["Abandoned", (row) => flagged("warn", row.abandoned)],
].map((column) => [...column, "number"]);

// A key can flood the seat with held requests, with tokens or with requests that are refused, so all three count.
function busiestFirst({ keys, gateway }) {
  const fields = ["in_flight", "tokens_per_second", "requests_per_second"];
  const load = (key) => sum(fields.map((field) => share(key[field], gateway[field])));
  return named(keys)
    .map((key) => ({ ...key, load: load(key), tokenShare: share(key.tokens_per_second, gateway.tokens_per_second) }))
    .sort((a, b) => b.load - a.load || b.completed - a.completed);
}

function limitsOf(key) {
  if (key.revoked) return el("span", "pill bad", "revoked");
  const limits = [
    key.weight !== 1 && `weight ${key.weight}`,
    key.rpm && `${brief(key.rpm)} rpm`,
    key.tpm && `${brief(key.tpm)} tpm`,
  ];
  return el("span", "muted", limits.filter(Boolean).join(", ") || "none");
}

function showKeys(keys) {
  const wanted = byId("key-filter").value.trim().toLowerCase();
  const rows = keys.filter((key) => key.name.toLowerCase().includes(wanted)).slice(0, KEYS_SHOWN);
  const columns = [
    ["Key", (key) => keyName(key.name)],
    ["Share of tokens", (key) => bar(percent(key.tokenShare), ["accent", key.tokenShare]), "wide"],
    ["Held", (key) => whole(key.in_flight), "number"],
    ...FIGURE_COLUMNS,
    ["Limits", limitsOf, "number"],
  ];
  show(byId("keys-shown"), `${rows.length} of ${whole(keys.length)}, busiest first; rates are of the last minute`);
  show(byId("keys"), table(columns, rows, "No key has such a name."));
}

function showReplicas({ replicas, tokenizer }) {
  const state = ({ trouble, audit }) => {
    if (audit) return audit.trusted ? el("span", "muted", "all replicas") : el("span", "pill warn", "audit failed");
    return el("span", trouble ? "pill bad" : "pill good", trouble ?? "in service");
  };
  const ofLimit = (used, limit) => (limit ? `${brief(used)} of ${brief(limit)}` : brief(used));
  const columns = [
    ["Name", (row) => el("b", "", row.name)],
    ["State", state],
    ["Calls in flight", (row) => ofLimit(row.in_flight, row.max_calls), "number"],
    ["Tokens in flight", (row) => ofLimit(row.tokens_in_flight, row.max_tokens_in_flight), "number"],
    ...FIGURE_COLUMNS,
  ];
  show(byId("replicas"), table(columns, [...named(replicas), ...named({ tokenizer })]));
}

function showRequests({ slowest, refusals }) {
  const when = ["Time", (record) => el("span", "muted", clock(record.time))];
  const who = ["Key", (record) => keyName(record.key)];
  const took = ["Took", (record) => duration(record.total_ms), "number"];
  const tokens = ["Tokens", (record) => brief(record.total_tokens), "number"];
  const id = ["Request", (record) => titled(el("code", "", record.id), `${record.id} ${record.route ?? ""}`)];
  const phases = (fullMs) => ["Phases", (record) => phaseBar(record, fullMs), "wide"];
  const reason = (record) =>
    el("span", record.outcome === "refused" ? "pill warn" : "pill bad", `${record.status} ${record.reason}`);
  const status = ["Status", (record) => (record.reason ? reason(record) : el("span", "muted", record.status))];
  const slowColumns = [when, who, took, phases(slowest[0]?.total_ms), tokens, status, id];
  show(byId("slowest"), table(slowColumns, slowest, "No requests yet."));
  show(byId("refusals"), table([when, who, status, took, phases(), tokens, id], refusals, "None so far."));
}
