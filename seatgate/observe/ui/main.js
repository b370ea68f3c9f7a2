// The key, the tabs, and the polling that drives the rest.

const POLL_MS = 2000;
const TAB_ITEM = "seatgate-tab";
const THEME_ITEM = "seatgate-theme";
const tabs = [...byId("tabs").children];

let mayMonitor = true; // false after a 403: to ask again would flood the gateway with refusals
let polls = 0; // numbers the polls, so that a late reply cannot replace a newer one
let nextPoll;

// With null, no view is shown.
function selectTab(selected) {
  for (const tab of tabs) {
    tab.ariaSelected = String(tab === selected);
    tab.tabIndex = tab === selected ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = tab !== selected;
  }
  if (selected) sessionStorage.setItem(TAB_ITEM, selected.id);
  poll();
}

function setMayMonitor(allowed) {
  mayMonitor = allowed;
  byId("no-monitor").hidden = allowed;
}

// Starts every view afresh, from what the tab has kept.
function openViews() {
  const isSignedIn = Boolean(savedKey());
  byId("sign-in").hidden = isSignedIn;
  byId("tabs").hidden = !isSignedIn;
  byId("forget").hidden = !isSignedIn;
  byId("key").value = "";
  setMayMonitor(true);
  resetMonitor();
  takeUsage(null);
  loadDecide();
  if (!isSignedIn) {
    selectTab(null);
    byId("key").focus();
    return;
  }
  const tab = byId(sessionStorage.getItem(TAB_ITEM) ?? "monitor-tab");
  selectTab(tab);
  tab.focus();
}

// Nothing of one key's user is left for the next.
function signOut(problem = "") {
  sessionStorage.removeItem(KEY_ITEM);
  sessionStorage.removeItem(TAB_ITEM);
  forgetDraft();
  show(byId("key-problem"), problem);
  openViews();
}

function signIn(key) {
  if (!couldBeKey(key)) return signOut(UNKNOWN_KEY);
  sessionStorage.setItem(KEY_ITEM, key);
  show(byId("key-problem"));
  openViews();
}

// What the visible view needs: a path, and the function that takes its reply. Null if nothing.
function wantedFigures() {
  if (document.hidden) return null;
  // Any key may see its own usage.
  if (!byId("usage").hidden) return { path: mayMonitor ? "usage" : "v1/usage", take: takeUsage };
  if (byId("monitor").hidden || !mayMonitor || isPaused()) return null;
  return { path: `stats?windows=${windowsWanted()}`, take: takeStats };
}

function takeFigures(reply, take) {
  if (reply.status === 200) take(reply.body);
  if (reply.status === 401) signOut(UNKNOWN_KEY);
  if (reply.status === 403) {
    setMayMonitor(false);
    resetMonitor();
    takeUsage(null);
    selectTab(byId(byId("usage").hidden ? "decide-tab" : "usage-tab"));
  }
}

// Health is always watched, since the title shows it; figures only while someone can see them.
async function poll() {
  clearTimeout(nextPoll);
  const mine = ++polls;
  const wanted = wantedFigures();
  showFreshness(); // the figures may have aged while they were out of sight
  const [healthReply, reply] = await Promise.all([
    get("health"),
    wanted && get(wanted.path, savedKey()),
  ]);
  if (mine !== polls) return;
  nextPoll = setTimeout(poll, POLL_MS);
  const figuresFailed = reply && ![200, 401, 403].includes(reply.status);
  if (figuresFailed) showOutage(reply);
  else if (healthReply.body.replicas) showHealth(healthReply.body);
  else showOutage(healthReply);
  if (reply) takeFigures(reply, wanted.take);
  showFreshness();
  byId("usage").classList.toggle("outdated", isUnreachable());
  showPictureField();
}

function setUpTabs() {
  for (const [index, tab] of tabs.entries()) {
    tab.onclick = () => selectTab(tab);
    tab.onkeydown = (event) => {
      const step = ARROW_STEPS[event.key];
      if (!step) return;
      const next = tabs.at((index + step) % tabs.length);
      selectTab(next);
      next.focus();
    };
  }
}

function setUpTheme() {
  const { style } = document.documentElement;
  style.colorScheme = sessionStorage.getItem(THEME_ITEM) ?? "";
  byId("theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const present = style.colorScheme || system;
    style.colorScheme = present === "dark" ? "light" : "dark";
    sessionStorage.setItem(THEME_ITEM, style.colorScheme);
  };
}

setUpTheme();
setUpTabs();
setUpMonitor(poll);
setUpUsage();
setUpDecide(() => signOut(UNKNOWN_KEY));
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn(byId("key").value.trim());
};
byId("forget").onclick = () => signOut();
document.onvisibilitychange = poll;
// Back can revive a page from before the key changed, with the last user's record in it.
window.onpageshow = (event) => {
  if (event.persisted) openViews();
};
openViews();
