// Whatever the server or a model says reaches the page as text nodes. The page's policy refuses markup from strings.

const POLL_MS = 1000;
const HISTORY_SAMPLES = 60;
const PAGE_SIZE = 50;
const PICKED_AT_FIRST = 3;
const ANSWER_TOKENS = 128;
const BOTTLENECKS = {
  idle: "Nothing: it is idle",
  low_concurrency: "Too few requests",
  compute: "Compute",
  batch_limit: "The batch size",
  device_cache: "The device tier",
  adapter_loading: "Loading adapters",
};

const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const history = []; // This holds the server's running totals, oldest first.
const picked = new Map(); // This maps the task id of each ticked adapter to the adapter.
const pageStarts = []; // This holds the last task id of each page before the current one.
// This maps task ids to table rows. Rows are reused, so that a refresh loses neither the focus nor a click.
const rows = new Map();
let adapters = [];
let hasPicked = false;
let baseModels = [];
let key = sessionStorage.getItem("key");
let comparison = null;
let timer;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  for (; size >= 1023.95 && units.length > 1; size /= 1024) units.shift();
  return `${Number(size.toFixed(1))} ${units[0]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 90) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  return seconds < 5400 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `status ${response.status}`), { status: response.status });
}

async function refresh() {
  const after = pageStarts.length ? `&after=${pageStarts.at(-1)}` : "";
  let needsKey = false;
  try {
    const read = async (path) => (await call(path, { signal: AbortSignal.timeout(30_000) })).json();
    const [stats, page] = await Promise.all([read("status"), read(`v1/adapters?limit=${PAGE_SIZE}${after}`)]);
    showAdapters(page);
    showStats(stats);
    showState("live", "Live");
  } catch (error) {
    needsKey = error.status === 401;
    if (needsKey) showState("", "Locked");
    else showState("down", error.status ? error.message : "No answer from the server");
  }
  $("key-form").hidden = !needsKey;
  $("key-note").textContent = key ? "That is not one of this server's keys." : "It is kept until this tab closes.";
  document.querySelector("main").hidden = needsKey || !baseModels.length;
  clearTimeout(timer);
  if (needsKey) $("key").focus();
  else if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
}

function showState(kind, text) {
  $("state").className = kind;
  if ($("state").textContent !== text) $("state").textContent = text;
  document.querySelector("main").classList.toggle("stale", kind !== "live");
}

function showStats(stats) {
  baseModels = stats.models.map(({ name }) => name);
  const alone = ({ dtype, max_model_len: length }) => `${dtype} · up to ${count(length)} tokens a request`;
  const share = (model) => bytes(model.device_adapter_bytes + model.device_kv_bytes);
  const facts = baseModels.length > 1 ? `${stats.models.map(share).join(" + ")} of the device tier` : alone(stats.models[0]);
  $("model").textContent = baseModels.join(" + ");
  $("model-facts").textContent = `· ${facts}${stats.tensor_parallel > 1 ? ` · on each of ${stats.tensor_parallel} devices` : ""}`;
  $("running").textContent = count(stats.running_requests);
  $("waiting").textContent = count(stats.waiting_requests);
  $("preemptions").textContent = count(stats.preemptions);
  $("bottleneck").textContent = BOTTLENECKS[stats.bottleneck] ?? stats.bottleneck;
  $("advice").textContent = stats.advice;
  $("drafts").textContent = `Speculation: ${Math.round(100 * stats.draft_acceptance_rate)}% of ${count(stats.draft_tokens)} drafts accepted.`;
  $("drafts").hidden = !stats.draft_tokens;
  showSpeed(stats.totals);
  showTier($("device"), "Device tier", stats.device);
  showTier($("host"), "Host tier", stats.host);
  $("evictions").replaceChildren(...stats.adapter_evictions.slice(0, 20).map(evictionItem));
  $("no-evictions").hidden = stats.adapter_evictions.length > 0;
}

function showSpeed(totals) {
  const before = history.at(-1) ?? totals;
  // The totals fall only when the server has restarted.
  if (totals.output_tokens < before.output_tokens || totals.seconds < before.seconds) history.length = 0;
  if (history.push(totals) > HISTORY_SAMPLES) history.shift();
  const ratio = (from, to, top, bottom) => (to[top] - from[top]) / (to[bottom] - from[bottom]);
  // Each point spans a few samples. Otherwise the line would jump with each step.
  const speedAt = (index) => ratio(history[Math.max(0, index - 3)], history[index], "output_tokens", "seconds");
  const speeds = history.map((_, index) => speedAt(index)).slice(1);
  const wait = ratio(history.at(-10) ?? history[0], totals, "wait_seconds", "first_tokens");
  $("tokens-per-second").textContent = speeds.length ? count(speeds.at(-1)) : "–";
  $("first-token").textContent = Number.isFinite(wait) ? duration(wait) : "–";
  if (speeds.length < 2) return;
  const top = Math.max(...speeds, 1);
  const line = speeds.map((speed, index) => `${(100 * index) / (speeds.length - 1)},${38 - (35 * speed) / top}`);
  $("speed-line").setAttribute("d", `M${line.join("L")}`);
  $("speed-area").setAttribute("d", `M0,40L${line.join("L")}L100,40Z`);
}

function showTier(box, title, tier) {
  const parts = [
    ["adapters", `${count(tier.adapters.resident)} adapter${tier.adapters.resident === 1 ? "" : "s"}`, tier.adapter_bytes],
    ["pinned", "Pinned KV", tier.pinned_kv_bytes],
    ["cached", "Cached KV", tier.kv_bytes - tier.pinned_kv_bytes],
    ["free", "Free", tier.free_bytes],
  ];
  if (!box.firstChild) {
    const bar = element("div", "bar", ...parts.map(([kind]) => element("span", kind)));
    box.append(element("h2", ""), bar, element("p", "legend"));
  }
  const [heading, bar, legend] = box.children;
  const hits = ({ hits, misses }) => (hits + misses ? `${count((100 * hits) / (hits + misses))}%` : "–");
  const use = `Hits: adapters ${hits(tier.adapters)}, KV ${hits(tier.kv_blocks)}`;
  const evicted = `Adapters evicted: ${count(tier.adapters.evictions)}`;
  heading.replaceChildren(
    title,
    element("span", "quiet", bytes(tier.capacity_bytes)),
    element("span", "quiet", `${use} · ${evicted}`),
  );
  parts.forEach(([, , size], index) => {
    bar.children[index].style.flexGrow = (1000 * size) / tier.capacity_bytes;
    bar.children[index].hidden = size === 0;
  });
  legend.replaceChildren(
    ...parts.map(([kind, label, size]) => element("span", kind, label, element("span", "quiet", bytes(size)))),
  );
}

function evictionItem({ lora_task_id: id, tier, seconds_ago: seconds, reason }) {
  const name = adapters.find((adapter) => adapter.lora_task_id === id)?.name || `Task ${id}`;
  const when = element("time", "quiet", seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
  return element("li", "", when, element("bdi", "", name), ` left the ${tier} tier`, element("p", "quiet", reason));
}

function showAdapters(page) {
  adapters = page.data;
  if (!hasPicked) {
    picked.clear();
    for (const adapter of adapters.slice(0, PICKED_AT_FIRST)) picked.set(adapter.lora_task_id, adapter);
  }
  const shown = adapters.map(adapterRow);
  const body = $("adapters");
  if (shown.length !== body.rows.length || shown.some((row, index) => row !== body.rows[index])) {
    body.replaceChildren(...shown);
  }
  const isWholeList = !page.has_more && !pageStarts.length;
  for (const [id, row] of rows) if (!row.isConnected) rows.delete(id);
  for (const id of picked.keys()) if (isWholeList && !rows.has(id)) picked.delete(id);
  $("no-adapters").hidden = adapters.length > 0 || !isWholeList;
  $("pager").hidden = isWholeList;
  $("previous").disabled = !pageStarts.length;
  $("next").disabled = !page.has_more;
}

function adapterRow(adapter) {
  const id = adapter.lora_task_id;
  if (!rows.has(id)) {
    const tick = Object.assign(element("input", ""), { type: "checkbox" });
    const first = element("td", "", element("label", "", tick, element("bdi", "")));
    rows.set(id, element("tr", "", first, ...Array.from({ length: 5 }, () => element("td", ""))));
  }
  const row = rows.get(id);
  const [tick, name] = row.querySelector("label").children;
  tick.checked = picked.has(id);
  tick.onchange = () => {
    hasPicked = true;
    if (tick.checked) picked.set(id, adapter);
    else picked.delete(id);
  };
  name.textContent = name.title = adapter.name || "(no name)";
  const tags = adapter.tiers.map((tier) => element("span", `tag ${tier}`, tier === adapter.pinned_in ? `${tier}, pinned` : tier));
  const cells = [[id], tags, [count(adapter.max_rank)], [bytes(adapter.size_bytes)], [count(adapter.active_requests)]];
  cells.forEach((content, index) => row.cells[index + 1].replaceChildren(...content));
  return row;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

async function answer(model, label, signal) {
  const [text, footer] = [element("p", ""), element("footer", "quiet", "Waiting")];
  $("answers").append(element("article", "", element("h3", "", label), text, footer));
  const content = $("prompt").value;
  const [path, prompt] = $("as-chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content }] }]
    : ["v1/completions", { prompt: content }];
  const options = { max_tokens: ANSWER_TOKENS, temperature: 0, stream: true, stream_options: { continuous_usage_stats: true } };
  const start = performance.now();
  try {
    const response = await call(path, { method: "POST", body: JSON.stringify({ model, ...prompt, ...options }), signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const [choice] = event.choices;
      text.append(choice.delta?.content ?? choice.text);
      const took = `${count(event.usage.completion_tokens)} tokens in ${duration((performance.now() - start) / 1000)}`;
      footer.textContent = choice.finish_reason === "length" ? `${took}, cut short` : took;
    }
  } catch (error) {
    footer.className = signal.aborted ? "quiet" : "error";
    footer.textContent = signal.aborted ? "Stopped" : error.message;
  }
}

$("compare").onsubmit = async (event) => {
  event.preventDefault();
  if (comparison) return comparison.abort();
  const theirs = baseModels.filter((name) => !picked.size || [...picked.values()].some(({ model }) => model === name));
  const bases = $("with-base").checked ? theirs.map((name) => [name, baseModels.length > 1 ? name : "Base model"]) : [];
  const models = [...bases, ...[...picked].map(([id, adapter]) => [id, adapter.id])];
  $("answers").replaceChildren(...(models.length ? [] : [element("p", "error", "Tick an adapter or the base model.")]));
  comparison = new AbortController();
  $("send").textContent = "Stop";
  await Promise.all(models.map(([model, label]) => answer(model, label, comparison.signal)));
  comparison = null;
  $("send").textContent = "Send";
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!comparison) $("compare").requestSubmit();
};

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("key").value.trim()));
  $("key").value = "";
  refresh();
};

function turnPage(change) {
  hasPicked = $("previous").disabled = $("next").disabled = true;
  change();
  refresh();
}

$("previous").onclick = () => turnPage(() => pageStarts.pop());
$("next").onclick = () => turnPage(() => pageStarts.push(adapters.at(-1).lora_task_id));
document.onvisibilitychange = () => document.hidden || refresh();
refresh();
