// Trying a decision: the form, the request that it makes, and the answers as bars.

const CRITERIA_HINTS = {
  choice: "Options, one a line, as “name” or “name: description”",
  score: "Levels, one a line, lowest first",
};
const EXAMPLES = [
  ["choice", "Which team should take this ticket?", "billing: invoice or refund\ntechnical: bugs and outages\nsales"],
  ["noul", "Does the customer ask for a refund?", ""],
  ["score", "How urgent is it?", "can wait\nthis week\ntoday"],
];

let asking = null; // the AbortController of the request on its way

function addQuestion(kind = "choice", instructions = "", criteria = "") {
  const fieldset = byId("question").content.firstElementChild.cloneNode(true);
  const fields = byId("questions").appendChild(fieldset).elements;
  fields.kind.value = kind;
  fields.instructions.value = instructions;
  fields.criteria.value = criteria;
  fields.kind.onchange = () => {
    const hint = CRITERIA_HINTS[fields.kind.value];
    fields.criteria.parentElement.hidden = fields.criteria.disabled = !hint;
    show(fields.criteria.previousElementSibling, hint ?? "");
  };
  fields.kind.onchange();
  fields.drop.onclick = () => {
    fieldset.remove();
    byId("add-question").focus();
  };
  return fields;
}

function readQuestion({ elements: fields }, index) {
  const lines = fields.criteria.value.split("\n").map((line) => line.trim()).filter(Boolean);
  const options = lines.map((line) => {
    const [, name, description] = line.match(/^(.+?)(?::\s+(.*))?$/s);
    return [name, description ?? null];
  });
  return { id: `q${index + 1}`, type: fields.kind.value, instructions: fields.instructions.value, lines, options };
}

// From [name, JSON text] pairs: an object would move numeric names to the front, and the model reads the order.
const objectJson = (pairs) => `{${pairs.map(([name, json]) => `${JSON.stringify(name)}:${json}`).join(",")}}`;

function requestJson(state, questions) {
  const fieldsJson = (pairs) => pairs.map(([name, value]) => [name, JSON.stringify(value)]);
  const questionJson = ({ type, instructions, lines, options }) => {
    const criteria = { choice: objectJson(fieldsJson(options)), score: JSON.stringify(lines) }[type];
    const common = fieldsJson(Object.entries({ type, instructions }));
    return objectJson(criteria ? [...common, ["criteria", criteria]] : common);
  };
  const asked = objectJson(questions.map((question) => [question.id, questionJson(question)]));
  return objectJson([["state", JSON.stringify(state)], ["questions", asked]]);
}

const repeatsAnOption = ({ type, options }) => type === "choice" && new Map(options).size < options.length;

// [a few words on the answer, [name, probability] of each outcome]
function outcomesOf({ type, lines, options }, answer) {
  if (type === "noul") return ["yes or no", [["yes", answer.noul], ["no", 1 - answer.noul]]];
  const confidence = `confidence ${percent(answer.confidence)}`;
  if (type === "choice") return [confidence, options.map(([name]) => [name, answer.probabilities[name]])];
  const score = `score ${answer.score.toFixed(2)} on 0 to ${lines.length - 1}`;
  return [`${score}, ${confidence}`, lines.map((line, level) => [line, answer.probabilities[level]])];
}

const resultCard = (title, note, ...rest) =>
  el("section", "card stack", el("div", "row", el("h2", "grow", el("bdi", "", title)), note), ...rest);

function answerCard(question, answer) {
  const [note, outcomes] = outcomesOf(question, answer);
  const highest = Math.max(...outcomes.map(([, chance]) => chance));
  const rows = outcomes.map(([name, chance]) => {
    const tone = chance === highest ? "accent" : "other";
    const figure = probability(chance);
    return el("div", `odds ${tone}`, el("bdi", "", name), bar(figure, [tone, chance]), el("span", "number", figure));
  });
  return resultCard(question.instructions, el("span", "muted", note), ...rows);
}

function countCard({ shim_accounted_total: total, max_prompt_tokens: largest, cap, lower_bound: lowerBound }) {
  const [tone, verdict] = total <= cap && !lowerBound ? ["good", "Fits"] : ["bad", "Over the cap"];
  return resultCard(
    `${lowerBound ? "At least " : ""}${whole(total)} of ${whole(cap)} tokens`,
    el("span", `pill ${tone}`, verdict),
    bar(percent(total / cap), [tone, Math.max(0.005, total / cap)]),
    el("p", "muted", `${probability(total / cap)} of the cap; the largest prompt has ${whole(largest)} tokens`),
  );
}

function timingCard(headers, totalMs) {
  const phases = [...(headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const record = { ...Object.fromEntries(phases.map(([, name, ms]) => [`${name}_ms`, Number(ms)])), total_ms: totalMs };
  const id = el("code", "muted", headers.get("X-Request-Id"));
  return resultCard(`Took ${duration(totalMs)}`, id, phaseBar(record), phaseLegend(record));
}

function showResult(reply, questions, totalMs) {
  const { status, body, headers } = reply;
  const counts = body._admission ?? body;
  const cards = [
    status !== 200 && el("p", "notice bad", problemOf(reply)),
    ...(body.answers ? questions.map((question) => answerCard(question, body.answers[question.id])) : []),
    counts.cap && countCard(counts),
    status === 200 && timingCard(headers, totalMs),
  ];
  show(byId("result"), ...cards.filter(Boolean));
}

async function ask(event) {
  event.preventDefault();
  resetResult("Waiting for the seat…");
  const questions = [...byId("questions").children].map(readQuestion);
  if (questions.some(repeatsAnOption)) {
    return show(byId("result"), el("p", "notice bad", "Two options of one question have the same name. Rename one."));
  }
  const { signal } = (asking = new AbortController());
  const key = byId("second-key").control.value.trim() || savedKey();
  const body = requestJson(byId("state").value, questions);
  const path = event.submitter === byId("count") ? "v1/count" : "v1/systemone";
  const started = performance.now();
  const reply = await call(path, { key, method: "POST", body, signal });
  if (signal.aborted) return;
  showResult(reply, questions, performance.now() - started);
  byId("result").scrollIntoView({ block: "nearest" });
  if (reply.status === 403) {
    byId("second-key").hidden = false;
    byId("second-key").control.focus();
  }
}

function resetDecide() {
  resetResult("Decide shows each answer's probabilities. Count only sizes the request, with no model call.");
  byId("ask").reset();
  byId("second-key").hidden = true;
  byId("questions").replaceChildren();
  for (const example of EXAMPLES) addQuestion(...example);
}

// Also drops the request on its way, whose reply would be taken for the answer to a newer one.
function resetResult(placeholder) {
  asking?.abort();
  show(byId("result"), el("p", "empty", placeholder));
}

function setUpDecide() {
  resetDecide();
  byId("ask").onsubmit = ask;
  byId("ask").onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    byId("send").click();
  };
  byId("add-question").onclick = () => addQuestion().instructions.focus();
}
