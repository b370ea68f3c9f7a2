// The "Try a decision" view: checks the form, sends it, and keeps the result honest.

const DECIDE_PATH = "v1/systemone";
const COUNT_PATH = "v1/count";
const INTRODUCTION =
  "Decide shows each answer's probabilities. Count only sizes the request, and asks no model.";
const STATE_FORMS = {
  json: "Sent as JSON",
  broken: "Not valid JSON, so it is sent as text",
  text: "",
};

let asking = null; // the AbortController of the request on its way
let asked = null; // { draft, pictures } of the result that is shown or awaited
let picturesAreKept = true;

function showPlaceholder(text) {
  asking?.abort(); // its reply would be taken for the answer to something newer
  asked = null;
  show(byId("result"), el("p", "empty", text));
  showIfOutdated();
}

function showIfOutdated() {
  const isSameText = JSON.stringify(asked?.draft) === JSON.stringify(readDraft());
  const isOutdated = asked !== null && !(isSameText && asked.pictures === pictures);
  byId("outdated").hidden = !isOutdated;
  byId("result").classList.toggle("outdated", isOutdated);
}

function showStateForm() {
  const form = formOf(byId("state").value);
  byId("state-form").className = form === "broken" ? "muted toned warn" : "muted";
  show(byId("state-form"), STATE_FORMS[form]);
}

function draftChanged() {
  let note = "";
  if (!picturesAreKept) note = "These pictures are too large to keep: a reload would lose them.";
  if (!keep(DRAFT_ITEM, readDraft())) note = "This is too large to keep: a reload would lose it.";
  show(byId("draft-note"), note);
  showStateForm();
  showIfOutdated();
}

function picturesChanged() {
  picturesAreKept = keep(PICTURES_ITEM, pictures);
  draftChanged();
}

// Marks every mistake at its field, and says whether there is none.
function isSendable({ state, questions }) {
  clearMistakes(byId("ask"));
  if (!state.trim() && !pictures.length) markMistake(byId("state"), "Type or paste a record.");
  if (!questions.length) markMistake(byId("add-question"), "Add at least one question.");
  for (const [index, fields] of questionFields().entries()) {
    const question = questions[index];
    if (!question.instructions.trim()) markMistake(fields.instructions, "Type the question.");
    const mistake = linesMistake(question);
    if (mistake) markMistake(fields.lines, mistake);
  }
  return !goToFirstMistake();
}

// Marks a refusal that belongs to one field, and says whether it did.
function markRefusal(reply) {
  const { reason, message, place } = refusalOf(reply);
  const [part, which, member] = place;
  const fields = questionFields().find((_, index) => questionId(index) === which);
  if (reply.status === 401 || reply.status === 403) {
    const lacksScope = "That key may not ask for decisions. Enter one that may.";
    byId("second-key-field").hidden = false;
    markMistake(byId("second-key"), reply.status === 401 ? UNKNOWN_KEY : lacksScope);
  } else if (reason === "max_tokens_exceeded") {
    return false;
  } else if (part === "state") {
    markMistake(byId("state"), "The gateway cannot use this record.", gatewaySays(message));
  } else if (part === "images" && pictures[which]) {
    const words = `The gateway cannot use ${pictures[which].name}.`;
    markMistake(byId("add-picture"), words, gatewaySays(message));
  } else if (part === "questions" && fields) {
    const control = member === "criteria" ? fields.lines : fields.instructions;
    markMistake(control, "The gateway cannot use this question.", gatewaySays(message));
  }
  return goToFirstMistake();
}

async function ask(path, onUnknownKey) {
  const draft = readDraft();
  if (!isSendable(draft)) return;
  const secondKey = byId("second-key").value.trim();
  if (secondKey && !couldBeKey(secondKey)) return markRefusal({ status: 401, body: {} });

  showPlaceholder("Waiting for the answer…");
  asked = { draft, pictures };
  asking = new AbortController();
  const { signal } = asking;
  const options = { method: "POST", body: requestJson(draft, pictures), signal };
  const started = performance.now();
  const reply = await call(path, secondKey || savedKey(), options);
  if (signal.aborted) return;

  if (reply.status === 401 && !secondKey) return onUnknownKey();
  if (markRefusal(reply)) return showPlaceholder("No answer. The form says why.");
  show(byId("result"), ...resultCards(reply, draft.questions, performance.now() - started));
  byId("result").firstElementChild.scrollIntoView({ block: "nearest" });
}

function copyRequest(asText) {
  const draft = readDraft();
  if (isSendable(draft)) copy(asText(requestJson(draft, pictures)));
}

// Shows what the tab has kept, or else the example.
function loadDecide() {
  showDraft(recall(DRAFT_ITEM) ?? EXAMPLE);
  pictures = recall(PICTURES_ITEM) ?? [];
  picturesAreKept = true;
  byId("second-key").value = "";
  byId("second-key-field").hidden = true;
  clearMistakes(byId("ask"));
  show(byId("draft-note"));
  showPictures();
  showStateForm();
  showPlaceholder(INTRODUCTION);
}

function forgetDraft() {
  sessionStorage.removeItem(DRAFT_ITEM);
  sessionStorage.removeItem(PICTURES_ITEM);
}

function setUpDecide(onUnknownKey) {
  const form = byId("ask");
  setUpPictures(picturesChanged);
  form.oninput = (event) => {
    clearMistakes(event.target.closest("fieldset") ?? event.target.closest(".field"));
    draftChanged();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    ask(event.submitter === byId("count") ? COUNT_PATH : DECIDE_PATH, onUnknownKey);
  };
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    byId("send").click();
  };
  byId("add-question").onclick = (event) => {
    clearMistakes(event.target.closest(".field"));
    addQuestion(BLANK_QUESTION).instructions.focus();
    draftChanged();
  };
  onAction("drop", (_, event) => {
    if (isRepeatedClick(event)) return;
    event.target.closest("fieldset").remove();
    byId("add-question").focus({ preventScroll: true });
    draftChanged();
  });
  const url = new URL(DECIDE_PATH, location.href).href;
  byId("copy-curl").onclick = () => copyRequest((json) => curlCommand(url, json));
  byId("copy-json").onclick = () => copyRequest((json) => json);
}
