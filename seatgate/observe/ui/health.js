// The gateway's health, in the header and in notices above every view.

let health = null; // the latest /health; null while the gateway does not answer

const isUnreachable = () => health === null;

// How many pictures the model reads in one request.
const maxPictures = () => health?.backend?.images?.max_images ?? 0;

function showStatus(tone, status, notices) {
  byId("health").className = `pill ${tone}`;
  show(byId("health"), status);
  show(byId("notices"), ...notices.map((text) => el("p", `notice ${tone}`, text)));
  document.title = tone === "good" ? "seatgate" : `${status} · seatgate`;
}

function showHealth(answer) {
  health = answer;
  const out = health.replicas.filter((replica) => !replica.healthy);
  const notices = [
    ...out.map((replica) => `Replica ${replica.name} is out of service: ${replica.trouble}`),
    ...health.warnings.map((warning) => `Warning: ${warning}`),
  ];
  if (health.status !== "ok") showStatus("bad", "Unavailable", notices);
  else if (notices.length) showStatus("warn", "Degraded", notices);
  else showStatus("good", "Healthy", notices);
  show(byId("about"), `${health.model.name} · cap ${whole(health.cap_tokens)} tokens`);
}

function showOutage(reply) {
  health = null;
  const problem = reply.status ? `The gateway answers with status ${reply.status}.` : NO_ANSWER;
  const meanwhile = "This page keeps trying, and its figures are not current.";
  showStatus("bad", "Unreachable", [`${problem} ${meanwhile}`]);
}
