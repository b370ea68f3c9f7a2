// Elements and figures. Data enters the page only as text nodes, and null is shown as missing, never as zero.

const MISSING = "–";
const PHASES = ["count", "queue", "model", "other"];

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const share = (part, whole) => (whole ? part / whole : 0);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Unchanged content is left alone, so that a selection survives a poll and a screen reader does not repeat itself.
function show(parent, ...children) {
  const next = parent.cloneNode();
  next.append(...children);
  if (!next.isEqualNode(parent)) parent.replaceChildren(...next.childNodes);
}

function formatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? MISSING : format(value));
}
const whole = formatter({ maximumFractionDigits: 0 });
const brief = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const rate = formatter({ notation: "compact", maximumFractionDigits: 1 });
const percent = formatter({ style: "percent" });
const probability = formatter({ style: "percent", minimumFractionDigits: 1 });

const clock = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");

function duration(ms) {
  if (ms == null) return MISSING;
  return ms < 999.5 ? `${ms < 10 ? rate(ms) : whole(ms)} ms` : `${brief(ms / 1000)} s`;
}

function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// Each part is [tone, its fraction of the whole width].
function bar(label, ...parts) {
  const node = el("div", "bar");
  for (const [tone, fraction] of parts.filter(([, fraction]) => fraction > 0)) {
    node.appendChild(el("span", tone)).style.width = `${100 * Math.min(1, fraction)}%`;
  }
  node.role = "img";
  node.title = label;
  return node;
}

// Each entry is [tone, name, value].
function legend(entries) {
  return el("div", "legend", ...entries.map(([tone, name, value]) => el("span", tone, `${name} `, el("b", "", value))));
}

// [phase, ms] for each phase that happened. "other" is the rest of the total, such as reading the body.
function phasesOf(record) {
  const timed = PHASES.map((phase) => [phase, record[`${phase}_ms`]]).filter(([, ms]) => ms != null);
  return [...timed, ["other", Math.max(0, record.total_ms - sum(timed.map(([, ms]) => ms)))]];
}

const longestPhase = (record) => phasesOf(record).sort((a, b) => b[1] - a[1])[0];
const phaseLegend = (record) => legend(phasesOf(record).map(([phase, ms]) => [phase, phase, duration(ms)]));

function phaseBar(record, fullMs = record.total_ms) {
  const phases = phasesOf(record);
  const label = phases.map(([phase, ms]) => `${phase} ${duration(ms)}`).join(", ");
  return bar(label, ...phases.map(([phase, ms]) => [phase, share(ms, fullMs)]));
}
