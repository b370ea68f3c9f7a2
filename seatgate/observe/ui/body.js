// From a draft to the request's JSON, and the mistakes that would make its answer meaningless.

const questionId = (index) => `question_${index + 1}`;

// "name: description" or "name". A colon with no space after it, as in 10:30, is part of a name.
function parseOption(line) {
  const [, name, description] = line.match(/^(.*?)(?:\s*:(?:\s+(.*))?)?$/s);
  return { name, description: description ?? null };
}

// A choice's options or a score's levels, each {name, description}.
function outcomesOf({ kind, lines }) {
  const trimmed = lines.split("\n").map((line) => line.trim());
  const filled = trimmed.filter(Boolean);
  if (kind === "choice") return filled.map(parseOption);
  return filled.map((name) => ({ name, description: null }));
}

function linesMistake(question) {
  if (question.kind === "noul") return null;
  const noun = question.kind === "choice" ? "option" : "level";
  const names = outcomesOf(question).map((outcome) => outcome.name);
  if (names.length < 2) return `Give at least two ${noun}s, each on a line of its own.`;
  if (names.includes("")) return "An option has no name before its colon.";
  const seen = new Set();
  for (const name of names) {
    if (seen.has(name.toLowerCase())) return `“${name}” is there twice. Rename or remove one.`;
    seen.add(name.toLowerCase());
  }
  return null;
}

// "json" for an object or an array, "broken" for text that only starts like one, else "text".
function formOf(state) {
  const text = state.trim();
  if (!/^[{[]/.test(text)) return "text";
  try {
    JSON.parse(text);
    return "json";
  } catch {
    return "broken";
  }
}

// JSON is written here as text. Through JavaScript's values, 3.10 would become 3.1 and options
// named by numbers would move to the front, and the model reads both.
function objectJson(members, separator = " ") {
  const written = members.map(([name, json]) => `${JSON.stringify(name)}: ${json}`);
  return `{${written.join(`,${separator}`)}}`;
}

function questionJson(question) {
  const outcomes = outcomesOf(question);
  const members = [
    ["type", JSON.stringify(question.kind)],
    ["instructions", JSON.stringify(question.instructions)],
  ];
  if (question.kind === "choice") {
    const options = outcomes.map(({ name, description }) => [name, JSON.stringify(description)]);
    members.push(["criteria", objectJson(options)]);
  }
  if (question.kind === "score") {
    members.push(["criteria", JSON.stringify(outcomes.map(({ name }) => name))]);
  }
  return objectJson(members);
}

function requestJson({ state, questions }, images) {
  const asked = questions.map((question, index) => [questionId(index), questionJson(question)]);
  const members = [
    ["state", formOf(state) === "json" ? state.trim() : JSON.stringify(state)],
    ["questions", objectJson(asked, "\n  ")],
  ];
  if (images.length) members.push(["images", JSON.stringify(images.map(({ uri }) => uri))]);
  return objectJson(members, "\n ");
}

// The body goes through standard input, where it needs no quoting and has no limit of length.
// No line of JSON can be the word END.
function curlCommand(url, json) {
  return [
    `curl -s '${url.replaceAll("'", "%27")}' -H "Authorization: Bearer $TOKEN" \\`,
    "  -H 'Content-Type: application/json' --data-binary @- <<'END'",
    json,
    "END",
    "",
  ].join("\n");
}
