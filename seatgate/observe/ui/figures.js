// Bars, legends and tables. A tone is a class of theme.css that names a colour.

const PHASES = ["count", "queue", "model"];

// Each part is {tone, fraction}, a fraction of the whole width. A bar is only a picture of
// figures that stand beside it as text.
function bar(parts) {
  const node = el("span", "bar");
  node.ariaHidden = "true";
  for (const { tone, fraction } of parts.filter((part) => part.fraction > 0)) {
    const piece = el("span", tone);
    piece.style.width = `${100 * Math.min(1, fraction)}%`;
    node.append(piece);
  }
  return node;
}

// Each entry is {tone, name, text}.
function legend(entries) {
  const item = ({ tone, name, text }) => el("span", tone, `${name} `, el("b", "", text));
  return el("div", "legend", ...entries.map(item));
}

// The phases that happened, as parts for a bar and entries for a legend. "other" is the rest of
// the total, such as reading the body.
function phasesOf(timing, fullMs = timing.total_ms) {
  const phases = PHASES.map((name) => ({ name, ms: timing[`${name}_ms`] }));
  const happened = phases.filter((phase) => phase.ms != null);
  const otherMs = timing.total_ms - sum(happened.map((phase) => phase.ms));
  happened.push({ name: "other", ms: Math.max(0, otherMs) });
  return happened.map(({ name, ms }) => ({
    name,
    tone: name,
    text: duration(ms),
    fraction: share(ms, fullMs),
  }));
}

// Each column is {heading, cell, className}, where `cell` makes the content for one row.
function table(columns, rows, whenEmpty) {
  if (!rows.length) return el("p", "empty", whenEmpty);
  const headings = columns.map((column) => el("th", column.className, column.heading));
  const lines = rows.map((row) => {
    const cells = columns.map((column) => el("td", column.className, column.cell(row)));
    return el("tr", "", ...cells);
  });
  return el("table", "", el("thead", "", el("tr", "", ...headings)), el("tbody", "", ...lines));
}

const column = (heading, cell, className = "") => ({ heading, cell, className });
const numberColumn = (heading, cell) => column(heading, cell, "number");

// A count that should be zero.
const flagged = (tone, count) => el("span", count ? `toned ${tone}` : "muted", whole(count));

// An object by name, as rows that know their names.
const named = (byName) => Object.entries(byName).map(([name, figures]) => ({ ...figures, name }));

// The rows whose names hold what was typed into a search field.
function filtered(rows, field) {
  const wanted = field.value.trim().toLowerCase();
  return rows.filter((row) => row.name.toLowerCase().includes(wanted));
}
