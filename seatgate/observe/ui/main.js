// The key, the tabs and the polling that drives the rest.

const POLL_MS = 2000;
const THEME_ITEM = "seatgate-theme";
const tabs = [...byId("tabs").children];

let mayMonitor = true; // false after a 403: to ask again would fill the gateway's list of refusals
let polls = 0;
let nextPoll;

function selectTab(selected) {
  for (const tab of tabs) {
    tab.ariaSelected = String(tab === selected);
    tab.tabIndex = tab === selected ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = tab !== selected;
  }
}

function showSignedIn(signedIn) {
  byId("sign-in").hidden = signedIn;
  byId("tabs").hidden = byId("forget").hidden = !signedIn;
  byId("no-monitor").hidden = mayMonitor;
  const first = byId(mayMonitor ? "monitor-tab" : "decide-tab");
  selectTab(signedIn ? first : null);
  (signedIn ? first : byId("key")).focus();
}

function useKey(key, problem = "") {
  if (key) sessionStorage.setItem(KEY_ITEM, key);
  else sessionStorage.removeItem(KEY_ITEM);
  mayMonitor = true;
  latest = null;
  byId("key").value = "";
  show(byId("key-problem"), problem);
  setPaused(false);
  showFigures();
  showSignedIn(Boolean(key));
  poll();
}

function takeStats(reply) {
  if (reply.status === 401) return useKey(null, `The gateway refused the key (${problemOf(reply)}).`);
  if (reply.status === 403) {
    mayMonitor = false;
    latest = null;
    showFigures();
    showSignedIn(true);
    return poll();
  }
  if (reply.status !== 200) return showOutage(reply);
  showHealth(reply.body.health);
  remember(reply.body);
  showFigures();
}

function takeHealth(reply) {
  if (reply.body.replicas) showHealth(reply.body);
  else showOutage(reply);
}

// Health is always watched, since the title shows it; the figures only while someone can see them move.
async function poll() {
  clearTimeout(nextPoll);
  const mine = ++polls;
  const wantsStats = savedKey() && mayMonitor && !isPaused() && !document.hidden;
  const reply = await (wantsStats ? get(`stats?windows=${secondsWanted()}`, savedKey()) : get("health"));
  if (mine !== polls) return;
  nextPoll = setTimeout(poll, POLL_MS);
  (wantsStats ? takeStats : takeHealth)(reply);
}

function setUpTabs() {
  for (const [index, tab] of tabs.entries()) {
    tab.onclick = () => selectTab(tab);
    tab.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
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
    const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = dark ? "light" : "dark";
    sessionStorage.setItem(THEME_ITEM, style.colorScheme);
  };
}

setUpTheme();
setUpTabs();
setUpMonitor();
setUpDecide();
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
};
byId("forget").onclick = () => {
  resetDecide();
  useKey(null);
};
document.onvisibilitychange = poll;
useKey(savedKey());
