// Perfetto cannot fetch from a plain HTTP address, so this page fetches the trace and posts it.

const { run, perfetto } = document.body.dataset;
const perfettoOrigin = new URL(perfetto).origin;
const element = (id) => document.getElementById(id);
const TOKEN_KEY = "trace-collector-token";
const PERFETTO_TIMEOUT_MS = 60_000;

function show(message, isError = false) {
  element("status").textContent = message;
  element("status").classList.toggle("error", isError);
}

function askForToken() {
  element("token-field").hidden = false;
  element("token").required = true;
  element("token").focus();
}

async function get(path) {
  const token = element("token").value.trim() || sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers });
  if (response.status === 401) {
    sessionStorage.removeItem(TOKEN_KEY);
    askForToken();
  } else if (token) {
    sessionStorage.setItem(TOKEN_KEY, token);
  }
  return response;
}

async function fetchTrace() {
  const response = await get(`trace${location.search}`);
  // Perfetto would show an error's body as an empty trace.
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new Error(problem.detail ?? `the collector answered ${response.status}`);
  }
  const count = (header) => Number(response.headers.get(header));
  const [kept, omitted] = [count("Trace-Span-Count"), count("Trace-Omitted-Spans")];
  const rest = omitted ? `; ${omitted.toLocaleString()} inner and shorter ones were left out` : "";
  return { buffer: await response.arrayBuffer(), size: `${kept.toLocaleString()} spans${rest}` };
}

// Perfetto answers PING with PONG once it is listening.
function untilListening(tab) {
  const deadline = Date.now() + PERFETTO_TIMEOUT_MS;
  return new Promise((resolve, reject) => {
    const onMessage = (event) => {
      if (event.source === tab && event.data === "PONG") settle(resolve);
    };
    const timer = setInterval(() => {
      if (tab.closed) settle(reject, new Error("Perfetto's tab was closed"));
      else if (Date.now() > deadline) settle(reject, new Error(`${perfetto} does not answer`));
      else tab.postMessage("PING", "*");
    }, 100);
    function settle(how, value) {
      clearInterval(timer);
      removeEventListener("message", onMessage);
      how(value);
    }
    addEventListener("message", onMessage);
  });
}

async function openInPerfetto() {
  // Opened before anything is awaited, or the browser would take it for a pop-up.
  const tab = open(`${perfetto}/#!/viewer`);
  if (!tab) throw new Error("the browser blocked the new tab; allow pop-ups for this page");
  const { buffer, size } = await fetchTrace().catch((error) => {
    tab.close();
    throw error;
  });
  show("Waiting for Perfetto…");
  await untilListening(tab);
  const trace = { buffer, title: run, fileName: `${run}.json`, localOnly: false };
  tab.postMessage({ perfetto: trace }, perfettoOrigin, [buffer]);
  show(`Sent to Perfetto: ${size}.`);
}

async function download() {
  const { buffer, size } = await fetchTrace();
  const href = URL.createObjectURL(new Blob([buffer], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${run}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  show(`Downloaded: ${size}.`);
}

async function perform(action) {
  const buttons = document.querySelectorAll("button");
  buttons.forEach((button) => (button.disabled = true));
  show("Fetching the trace…");
  try {
    await action();
  } catch (error) {
    show(`That did not work: ${error.message}.`, true);
  } finally {
    buttons.forEach((button) => (button.disabled = false));
  }
}

document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  perform(openInPerfetto);
});
element("download").addEventListener("click", () => perform(download));

const filters = [...new URLSearchParams(location.search)].map((pair) => pair.join(" "));
element("filters").textContent = filters.join(" · ");
element("filters").hidden = filters.length === 0;
// Asked now, so that a token can be typed before the first click.
get("../../runs?limit=1").catch(() => show("The collector cannot be reached.", true));
