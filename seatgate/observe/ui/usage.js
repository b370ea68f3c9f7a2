// The Usage view: tokens by key and UTC day, against the keys' budgets.

const NEARLY_SPENT = 0.8;
const BUDGETS_SHOWN = 50;
const ALL_KEYS = ""; // no key can have this name
const DAY_FIGURES = ["requests", "decisions", "tokens", "refusals"];

let usage = null; // the latest GET /usage

function budgetTone(fraction) {
  if (fraction >= 1) return "bad";
  return fraction >= NEARLY_SPENT ? "warn" : "accent";
}

function budgetCell(spent, budget) {
  if (!budget) return el("div", "", whole(spent), el("span", "muted", ", no budget"));
  const fraction = spent / budget;
  const tone = budgetTone(fraction);
  const state = fraction >= 1 ? "spent" : percent(fraction);
  const amounts = el("span", "grow", whole(spent), el("span", "muted", ` of ${whole(budget)}`));
  const text = el("div", "spent", amounts, el("b", `toned ${tone}`, state));
  return el("div", "", text, bar([{ tone, fraction }]));
}

// "2027-01-02" is in the month "2027-01".
const monthOf = (day) => day.slice(0, 7);

function monthBefore(day) {
  const date = new Date(day);
  date.setUTCDate(0); // the last day of the month before
  return monthOf(date.toISOString());
}

function tokensLastMonth(key) {
  const month = monthBefore(usage.today);
  return sum(key.days.filter(({ day }) => monthOf(day) === month).map((day) => day.tokens));
}

function usageName(key) {
  const name = action("usage-of", key.name, "link name", key.name);
  return key.revoked ? el("div", "", name, el("span", "pill bad", "revoked")) : name;
}

const BUDGET_COLUMNS = [
  column("Key", usageName),
  column("Today", (key) => budgetCell(key.tokens_today, key.tokens_per_day), "budget"),
  column("This month", (key) => budgetCell(key.tokens_this_month, key.tokens_per_month), "budget"),
  numberColumn("Last month", (key) => whole(tokensLastMonth(key))),
];

// How close a key is to the end of either budget.
function spentShare(key) {
  const today = share(key.tokens_today, key.tokens_per_day);
  return Math.max(today, share(key.tokens_this_month, key.tokens_per_month));
}

function mostSpentFirst(a, b) {
  return spentShare(b) - spentShare(a) || b.tokens_this_month - a.tokens_this_month;
}

function showBudgets(keys) {
  const rows = filtered(keys, byId("usage-filter")).sort(mostSpentFirst).slice(0, BUDGETS_SHOWN);
  const which = rows.length < keys.length ? `${rows.length} of ${whole(keys.length)} keys; ` : "";
  show(byId("budgets-shown"), `${which}days and months are in UTC`);
  show(byId("budgets"), table(BUDGET_COLUMNS, rows, "No key has such a name."));
}

// The days of these keys added together, the latest first.
function daysOf(keys) {
  const days = new Map();
  for (const used of keys.flatMap((key) => key.days)) {
    if (!days.has(used.day)) days.set(used.day, { day: used.day });
    const total = days.get(used.day);
    for (const name of DAY_FIGURES) total[name] = (total[name] ?? 0) + used[name];
  }
  return [...days.values()].sort((a, b) => b.day.localeCompare(a.day));
}

function showDays(keys) {
  const chosen = keys.find((key) => key.name === byId("usage-key").value);
  const days = daysOf(chosen ? [chosen] : keys);
  const budget = chosen?.tokens_per_day;
  const top = budget ?? Math.max(0, ...days.map((day) => day.tokens));
  const dayBar = ({ tokens }) => {
    const fraction = share(tokens, top);
    return bar([{ tone: budget ? budgetTone(fraction) : "accent", fraction }]);
  };
  const columns = [
    column("Day", ({ day }) => (day === usage.today ? el("b", "", "Today") : day)),
    numberColumn("Tokens", (day) => whole(day.tokens)),
    column(budget ? `Against ${brief(budget)} a day` : "", dayBar, "half"),
    numberColumn("Requests", (day) => whole(day.requests)),
    numberColumn("Decisions", (day) => whole(day.decisions)),
    numberColumn("Refusals", (day) => flagged("warn", day.refusals)),
  ];
  show(byId("days"), table(columns, days, "No use in the last two months."));
}

function showUsage() {
  byId("usage-figures").hidden = !usage;
  if (!usage) return;
  const keys = named(usage.keys);
  const chooser = byId("usage-key");
  const chosen = chooser.value;
  const options = keys.map((key) => new Option(key.name, key.name));
  show(chooser, new Option("All keys", ALL_KEYS), ...options);
  chooser.value = Object.hasOwn(usage.keys, chosen) ? chosen : ALL_KEYS;
  byId("usage-not-stored").hidden = usage.stored;
  showBudgets(keys);
  showDays(keys);
}

function takeUsage(answer) {
  usage = answer;
  showUsage();
}

function setUpUsage() {
  byId("usage-filter").oninput = showUsage;
  byId("usage-key").onchange = showUsage;
  onAction("usage-of", (name) => {
    byId("usage-key").value = name;
    showUsage();
    byId("usage-key").scrollIntoView({ block: "nearest" });
  });
}
