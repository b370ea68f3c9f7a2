// Plots of the one-second windows. Pointing, or the arrow keys, picks the same second in all of them.

const perSecond = (count, second) => share(count, second.seconds);
const answered = (second) => second.outcomes.finished ?? 0;
const overReplicas = (second, field) => sum(Object.values(second.replicas).map((replica) => replica[field]));
const busyShare = (second) =>
  Math.min(1, share(overReplicas(second, "busy_seconds"), second.seconds * Object.keys(second.replicas).length));

// Each series is [tone, name, its value in one window].
const PLOTS = [
  {
    title: "Requests a second",
    format: rate,
    series: [
      ["accent", "answered", (second) => perSecond(answered(second), second)],
      ["bad", "not answered", (second) => perSecond(sum(Object.values(second.outcomes)) - answered(second), second)],
    ],
  },
  {
    title: "Latency",
    format: duration,
    series: [
      ["accent", "p50", (second) => second.p50_ms],
      ["tail", "p95", (second) => second.p95_ms],
    ],
  },
  {
    title: "Calls at peak",
    format: whole,
    series: [
      ["model", "in flight", (second) => overReplicas(second, "peak_in_flight")],
      ["queue", "queued", (second) => second.peak_queue],
    ],
  },
  {
    title: "Tokens a second",
    format: rate,
    series: [["count", "answered", (second) => perSecond(second.tokens, second)]],
  },
];

let plotted = { seconds: [], now: 0, span: 1 };
let pickedTime = null;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A round top for the axis, whose half is whole too.
function axisTop(highest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, highest)));
  return [2, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= highest);
}

// A line breaks where a value is missing or the gateway was not running.
function unbrokenRuns(seconds, valueOf) {
  const runs = [];
  let previous;
  for (const second of seconds.filter((each) => valueOf(each) != null)) {
    if (!previous || second.end - second.seconds - previous.end > 0.5) runs.push([]);
    runs.at(-1).push(second);
    previous = second;
  }
  return runs;
}

function drawPlot({ format, series, area, readout }, picked) {
  const { seconds, now, span } = plotted;
  const top = axisTop(Math.max(0, ...series.flatMap(([, , valueOf]) => seconds.map(valueOf))));
  const x = (second) => (100 - (100 * (now - second.end)) / span).toFixed(2);
  const paths = series.toReversed().flatMap(([tone, , valueOf]) => {
    const point = (second) => `${x(second)} ${(100 - (100 * valueOf(second)) / top).toFixed(2)}`;
    const runs = unbrokenRuns(seconds, valueOf).map((run) => [`M${run.map(point).join("L")}h0`, x(run[0])]);
    return [
      svg("path", { class: `area ${tone}`, d: runs.map(([line, left]) => `${line}V100H${left}Z`).join("") }),
      svg("path", { class: `line ${tone}`, d: runs.map(([line]) => line).join("") }),
    ];
  });
  const grid = svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  const cursor = svg("path", { class: "cursor", d: picked ? `M${x(picked)} 0V100` : "" });
  const labels = (className, ...texts) => el("div", className, ...texts.map((text) => el("span", "", text)));
  area.replaceChildren(
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, grid, ...paths, cursor),
    labels("y-axis", format(top), format(top / 2), "0"),
    labels("x-axis", clock(now - span), clock(picked?.end ?? now)),
  );
  const shown = picked ?? seconds.at(-1);
  show(readout, legend(series.map(([tone, name, valueOf]) => [tone, name, format(shown && valueOf(shown))])));
}

function pickTime(time) {
  pickedTime = time;
  const distance = (second) => Math.abs(second.end - time);
  const picked = time === null ? null : plotted.seconds.toSorted((a, b) => distance(a) - distance(b))[0];
  for (const plot of PLOTS) drawPlot(plot, picked);
}

// A gateway that has just started fills the plots with what it has, down to a minute.
function showPlots(seconds, now, longestSpan) {
  const span = Math.min(longestSpan, Math.max(60, now - (seconds[0]?.end ?? now)));
  plotted = { seconds: seconds.filter((second) => second.end >= now - span), now, span };
  pickTime(pickedTime);
}

function stepThroughPlots(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const time = (pickedTime ?? plotted.now) + step * (event.shiftKey ? 10 : 1);
  pickTime(Math.min(plotted.now, Math.max(plotted.seconds[0]?.end ?? 0, time)));
}

function setUpPlots() {
  for (const plot of PLOTS) {
    const area = (plot.area = el("div", "plot"));
    plot.readout = el("div");
    Object.assign(area, { tabIndex: 0, role: "img", ariaLabel: `${plot.title}; arrow keys step through time` });
    area.onpointermove = (event) => {
      const { right, width } = area.getBoundingClientRect();
      pickTime(plotted.now - (plotted.span * (right - event.clientX)) / width);
    };
    area.onpointerleave = area.onblur = () => pickTime(null);
    area.onkeydown = stepThroughPlots;
    byId("plots").append(el("section", "card", el("h2", "", plot.title), plot.readout, area));
  }
}
