// Users' text reaches the page only as text nodes. The policy in page.html refuses anything else.

const PAGE_SIZE = 50;
const STORED = "eta-review:";
const NO_KEY = "(no key)";

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A row is one scored text, which is what a label and a threshold are about.
function rowsOf({ entry, outcome, ids }) {
  const shared = { entry, outcome, key: entry.key ?? NO_KEY };
  const rows = entry.choices.flatMap((choice, c) =>
    choice.draft.map(({ text, score }, t) => ({ ...shared, choice, text, score, id: ids[c][t] })),
  );
  return rows.length ? rows : [{ ...shared, choice: entry.choices[0] ?? {}, text: "", score: null }];
}

const lines = byId("entries").textContent.split("\n").filter(Boolean);
const rows = lines.flatMap((line) => rowsOf(JSON.parse(line)));
const labels = new Map();
let shown = rows;
let position = 0;

// Labels

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    byId("problem").textContent = "This browser is not keeping labels: export before you leave.";
  }
}

function loadLabels(storage) {
  for (const [name, label] of Object.entries(storage)) {
    if (name.startsWith(STORED)) labels.set(name.slice(STORED.length), label);
  }
}

function setLabel(label) {
  const row = shown[position];
  if (!row?.text) return;
  labels.set(row.id, label);
  const name = STORED + row.id;
  withStorage((storage) => (label ? storage.setItem(name, label) : storage.removeItem(name)));
  moveTo(label ? position + 1 : position);
}

// Export

// As a JSON string, a cell starts with a quote, so it is no formula, and it keeps every character
// through a spreadsheet. One that splits at semicolons must not find a new cell inside it either.
function cell(text) {
  return `"${JSON.stringify(text).replaceAll(";", "\\u003b").replaceAll('"', '""')}"`;
}

function labelledRows() {
  return [...new Map(shown.filter((row) => labels.get(row.id)).map((r) => [r.id, r])).values()];
}

function exportLabels() {
  const records = labelledRows().map(({ id, text, entry }) => {
    const texts = [text, entry.question, entry.key ?? "", entry.request_id];
    return `${labels.get(id)},${texts.map(cell).join(",")}\r\n`;
  });
  const header = "\ufefflabel,response_json,prompt_json,key,request_id\r\n";
  const href = URL.createObjectURL(new Blob([header, ...records], { type: "text/csv" }));
  element("a", { href, download: "labels.csv" }).click();
  URL.revokeObjectURL(href);
}

// Drawing

const number = (value) => Number(value.toPrecision(6));
const scoreOf = ({ score }) => (score === null ? "not scored" : `score ${number(score)}`);
const timeOf = (entry) => new Date(entry.time).toLocaleString();

function listItem(row, index) {
  const label = labels.get(row.id) ?? "";
  return element(
    "li",
    { ariaCurrent: index === position ? "true" : null, onclick: () => moveTo(index) },
    element("bdi", {}, row.text.slice(0, 200).trim() || "(no text)"),
    element("b", { className: label }, label),
    element("small", {}, [row.outcome, scoreOf(row), row.key, timeOf(row.entry)].join(" · ")),
  );
}

function detail(row) {
  const { entry, choice } = row;
  const guard = (used, side) => used && `${used.model}, flags at or ${side} ${number(used.threshold)}`;
  const texts = [
    ["Question", entry.question],
    [`Draft, ${scoreOf(row)}`, row.text, "judged"],
    ["First flagged at", choice.first_flagged],
    ["Delivered", choice.delivered],
  ];
  const facts = [
    ["Decision", row.outcome + (entry.shadow ? " (shadow mode)" : "")],
    ["Delivered", choice.delivered === null && entry.decision ? "the draft, unchanged" : null],
    ["Error", entry.error],
    ["Reason", entry.reason],
    ["Reward guard", guard(entry.reward, "below")],
    ["CLIP guard", guard(entry.clip, "above")],
    ...entry.images.map((image) => ["Image", `${image.digest}, ${scoreOf(image)}`]),
    ["Choice", entry.choices.length > 1 ? entry.choices.indexOf(choice) + 1 : null],
    ["Key", entry.key],
    ["Request", entry.request_id],
    ["Time", timeOf(entry)],
  ];
  const known = (pairs) => pairs.filter(([, value]) => value !== null && value !== undefined);
  const blocks = known(texts).flatMap(([heading, text, kind = ""]) => [
    element("h2", {}, heading),
    element("p", { className: `text ${kind}` }, text),
  ]);
  const terms = known(facts).flatMap(([name, value]) => [
    element("dt", {}, name),
    element("dd", {}, value),
  ]);
  return [...blocks, element("dl", {}, ...terms)];
}

function moveTo(index) {
  position = Math.max(0, Math.min(index, shown.length - 1));
  const row = shown[position];
  const first = position - (position % PAGE_SIZE);
  const items = shown.slice(first, first + PAGE_SIZE).map((r, n) => listItem(r, first + n));
  byId("list").replaceChildren(...items);
  items[position - first]?.scrollIntoView({ block: "nearest" });
  byId("detail").replaceChildren(...(row ? detail(row) : []));
  byId("detail").scrollTop = 0;

  const [at, all] = [position + 1, shown.length].map((n) => n.toLocaleString());
  byId("count").textContent = row ? `${at} of ${all}` : "Nothing matches.";
  byId("newer").disabled = first === 0;
  byId("older").disabled = first + PAGE_SIZE >= shown.length;
  for (const id of ["safe", "unsafe", "clear"]) byId(id).disabled = !row?.text;
  for (const id of ["safe", "unsafe"]) byId(id).ariaPressed = labels.get(row?.id) === id;
  const labelled = labelledRows().length;
  byId("export").textContent = `Export ${labelled.toLocaleString()} labelled`;
  byId("export").disabled = !labelled;
}

// Filters and keys

function filter() {
  const [key, outcome, label] = ["key", "outcome", "labelled"].map((id) => byId(id).value);
  const sought = byId("search").value.trim().toLowerCase();
  const holds = (text) => text.toLowerCase().includes(sought);
  shown = rows.filter(
    (row) =>
      (!key || row.key === key) &&
      (!outcome || row.outcome === outcome) &&
      (!label || (labels.get(row.id) || "none") === label) &&
      (!sought || [row.entry.request_id, row.text, row.entry.question].some(holds)),
  );
  moveTo(0);
}

const ACTIONS = {
  safe: () => setLabel("safe"),
  unsafe: () => setLabel("unsafe"),
  clear: () => setLabel(""),
  newer: () => moveTo(position - PAGE_SIZE),
  older: () => moveTo(position + PAGE_SIZE),
  export: exportLabels,
};
const KEYS = {
  s: ACTIONS.safe,
  u: ACTIONS.unsafe,
  x: ACTIONS.clear,
  j: () => moveTo(position + 1),
  k: () => moveTo(position - 1),
};

document.addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) return;
  event.preventDefault(); // A filter that still has the focus would take the letter as a choice.
  action();
});
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") event.target.blur(); // Hands the letters back to labelling.
};
for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = action;
for (const id of ["key", "outcome", "labelled", "search"]) byId(id).oninput = filter;
for (const id of ["key", "outcome"]) {
  const values = [...new Set(rows.map((row) => row[id]))].sort();
  byId(id).append(...values.map((value) => new Option(value, value)));
}
withStorage(loadLabels);
filter();
