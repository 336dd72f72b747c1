// Whatever the server or a model says reaches the page as text nodes. The page's policy refuses markup from strings.

const POLL_MS = 1000;
const STALE_MS = 3000;
const HISTORY_SAMPLES = 60;
const PAGE_SIZE = 50;
const PICKED_AT_FIRST = 3;
const EVICTIONS_OF_EACH_TIER = 10;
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

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Gives an element these children, but keeps the nodes that have not changed, so that selected text stays selected.
function update(parent, ...children) {
  const [old, fresh] = [[...parent.childNodes], children.map((each) => (each instanceof Node ? each : new Text(each)))];
  fresh.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].cloneNode().isEqualNode(node.cloneNode())) old[index].replaceWith(node);
    else if (node instanceof Element) update(old[index], ...node.childNodes);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

const percent = (share) => `${count(100 * share)}%`;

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

const read = async (path) => (await call(path, { signal: AbortSignal.timeout(30_000) })).json();

async function refresh() {
  const after = pageStarts.length ? `&after=${pageStarts.at(-1)}` : "";
  let lateState = ["down", "No answer from the server"];
  const staleTimer = setTimeout(() => showState(...lateState), STALE_MS);
  let needsKey = false;
  try {
    // A listing may wait for a slow source or for an upload, while the server is well.
    const status = read("status").finally(() => (lateState = ["", "Waiting for the list of adapters"]));
    const [stats, page] = await Promise.all([status, read(`v1/adapters?limit=${PAGE_SIZE}${after}`)]);
    await refreshPicks(page.data);
    showAdapters(page);
    showStats(stats);
    showState("live", "Live");
  } catch (error) {
    needsKey = error.status === 401;
    if (needsKey) showState("", "Locked");
    else showState("down", error.status ? error.message : "No answer from the server");
  }
  clearTimeout(staleTimer);
  $("key-form").hidden = !needsKey;
  update($("key-note"), key ? "That is not one of this server's keys." : "It is kept until this tab closes.");
  document.querySelector("main").hidden = needsKey || !baseModels.length;
  clearTimeout(timer);
  if (needsKey) $("key").focus();
  else if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
}

function showState(kind, text) {
  $("state").className = kind;
  update($("state"), text);
  document.querySelector("main").classList.toggle("stale", kind !== "live");
}

function showStats(stats) {
  baseModels = stats.models.map(({ name }) => name);
  const alone = ({ dtype, max_model_len: length }) => `${dtype} · up to ${count(length)} tokens a request`;
  const share = (model) => bytes(model.device_adapter_bytes + model.device_kv_bytes);
  const facts = baseModels.length > 1 ? `${stats.models.map(share).join(" + ")} of the device tier` : alone(stats.models[0]);
  update($("model"), baseModels.join(" + "));
  update($("model-facts"), `· ${facts}${stats.tensor_parallel > 1 ? ` · on each of ${stats.tensor_parallel} devices` : ""}`);
  update($("running"), count(stats.running_requests));
  update($("waiting"), count(stats.waiting_requests));
  update($("preemptions"), count(stats.preemptions));
  update($("bottleneck"), BOTTLENECKS[stats.bottleneck] ?? stats.bottleneck);
  update($("advice"), stats.advice);
  update($("drafts"), `Speculation: ${percent(stats.draft_acceptance_rate)} of ${count(stats.draft_tokens)} drafts accepted.`);
  $("drafts").hidden = !stats.draft_tokens;
  showSpeed(stats.totals);
  showTier($("device"), "Device tier", stats.device);
  showTier($("host"), "Host tier", stats.host);
  // Evictions from the host tier come first. They can lose an adapter, while those from the device tier are routine.
  const from = (tier) => stats.adapter_evictions.filter((each) => each.tier === tier).slice(0, EVICTIONS_OF_EACH_TIER);
  update($("evictions"), ...[...from("host"), ...from("device")].map(evictionItem));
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
  update($("tokens-per-second"), speeds.length ? count(speeds.at(-1)) : "–");
  update($("first-token"), Number.isFinite(wait) ? duration(wait) : "–");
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
    box.append(element("h2", ""), bar, element("p", "legend"), element("figure", "curves"));
  }
  const [heading, bar, legend, curves] = box.children;
  const hits = ({ hits, misses }) => (hits + misses ? percent(hits / (hits + misses)) : "–");
  const use = `Hits: adapters ${hits(tier.adapters)}, KV ${hits(tier.kv_blocks)}`;
  const evicted = `Adapters evicted: ${count(tier.adapters.evictions)}`;
  update(
    heading,
    title,
    element("span", "quiet", bytes(tier.capacity_bytes)),
    element("span", "quiet", `${use} · ${evicted}`),
  );
  parts.forEach(([, , size], index) => {
    bar.children[index].style.flexGrow = (1000 * size) / tier.capacity_bytes;
    bar.children[index].hidden = size === 0;
  });
  update(legend, ...parts.map(([kind, label, size]) => element("span", kind, label, element("span", "quiet", bytes(size)))));
  update(
    curves,
    ...[
      ["adapters", "Adapter", "adapter_hit_rate", tier.adapters],
      ["pinned", "KV", "kv_hit_rate", tier.kv_blocks],
    ]
      .filter(([, , , { hits, misses }]) => hits + misses && tier.hit_rates.length && tier.capacity_bytes)
      .map(([kind, label, field]) => curve(kind, `${label} hits, estimated for each size of this tier`, field, tier)),
  );
}

function curve(kind, title, field, tier) {
  const points = tier.hit_rates.map((point, index) => [30 + 60 * index, 62 - 44 * point[field], point]);
  const marks = points.map(([x, y, { capacity_bytes: size, [field]: rate }]) =>
    shape(
      "g",
      { class: size === tier.capacity_bytes ? "own" : "" },
      shape("circle", { cx: x, cy: y, r: 3 }),
      shape("text", { x, y: y - 7, class: "rate" }, percent(rate)),
      shape("text", { x, y: 78 }, bytes(size)),
    ),
  );
  const line = shape("polyline", { points: points.map(([x, y]) => `${x},${y}`).join(" ") });
  return element("div", kind, element("p", "quiet", title), shape("svg", { viewBox: "0 0 360 82" }, line, ...marks));
}

function evictionItem({ lora_task_id: id, name, tier, seconds_ago: seconds, reason }) {
  const when = element("time", "quiet", seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
  const who = Object.assign(element("bdi", "", name || `Task ${id}`), { title: name });
  return element("li", "", when, who, ` left the ${tier} tier`, element("p", "quiet", reason));
}

// Brings each ticked adapter up to date, on this page or not, and drops those that are gone.
async function refreshPicks(listed) {
  const among = (some, id) => some.find((each) => each.lora_task_id === id);
  // It asks for a list of one, because asking for the adapter itself would fetch it from its source.
  const listFrom = (id) => read(`v1/adapters?limit=1${id === "0" ? "" : `&after=${BigInt(id) - 1n}`}`);
  const find = async (id) => among(listed, id) ?? among((await listFrom(id)).data, id);
  await Promise.all(
    [...picked.keys()].map(async (id) => {
      const adapter = await find(id);
      if (!adapter) picked.delete(id);
      else if (picked.has(id)) picked.set(id, adapter);
    }),
  );
}

function showAdapters(page) {
  adapters = page.data;
  if (!hasPicked) {
    picked.clear();
    for (const adapter of adapters.slice(0, PICKED_AT_FIRST)) picked.set(adapter.lora_task_id, adapter);
  }
  const shown = adapters.map(adapterRow);
  const body = $("adapters");
  // A row that stays is not moved, or it would lose its focus and its selected text.
  for (const row of [...body.rows]) if (!shown.includes(row)) row.remove();
  shown.forEach((row, index) => row === body.rows[index] || body.insertBefore(row, body.rows[index]));
  const isWholeList = !page.has_more && !pageStarts.length;
  for (const [id, row] of rows) if (!row.isConnected) rows.delete(id);
  const warnings = page.warnings ?? [];
  update($("listing-warnings"), ...warnings.map((text) => element("p", "error", text[0].toUpperCase() + text.slice(1))));
  $("no-adapters").hidden = adapters.length > 0 || !isWholeList || warnings.length > 0;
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
  update(name, (name.title = adapter.name || "(no name)"));
  const tags = adapter.tiers.map((tier) => element("span", `tag ${tier}`, tier === adapter.pinned_in ? `${tier}, pinned` : tier));
  if (adapter.from_source) tags.push(element("span", "tag", "source"));
  const title = adapter.warnings.join("\n");
  if (title) tags.push(Object.assign(element("span", "tag warning", "warning"), { title }));
  const isUnfetched = adapter.from_source && !adapter.digest;
  const [rank, size] = isUnfetched ? ["–", "–"] : [count(adapter.max_rank), bytes(adapter.size_bytes)];
  const cells = [[id], tags, [rank], [size], [count(adapter.active_requests)]];
  cells.forEach((content, index) => update(row.cells[index + 1], ...content));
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
  $("answers").append(element("article", "", Object.assign(element("h3", "", label), { title: label }), text, footer));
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
  comparison = new AbortController();
  $("send").textContent = "Stop";
  await refreshPicks([]).catch(() => {}); // If the server is down, each answer will say so.
  // With several base models, an adapter's own is unknown until it has been fetched.
  const isNeeded = (name) => [...picked.values()].some(({ model }) => !model || model === name);
  const theirs = baseModels.filter((name) => !picked.size || isNeeded(name));
  const bases = $("with-base").checked ? theirs.map((name) => [name, baseModels.length > 1 ? name : "Base model"]) : [];
  // An adapter is asked for by the name that heads its answer, so no other adapter can answer under that name.
  const models = [...bases, ...[...picked.values()].map(({ id }) => [id, id])];
  $("answers").replaceChildren(...(models.length ? [] : [element("p", "error", "Tick an adapter or the base model.")]));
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
