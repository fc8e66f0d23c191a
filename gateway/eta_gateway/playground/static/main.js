// The conversation: one question at a time, each sent with the turns that were answered before it.

import { $, showProblem } from "./dom.js";
import { KeyError, fetchSetup, streamChat, userMessage } from "./gateway.js";
import { chooseFile, setImage, takeImage } from "./picker.js";
import { Turn } from "./turn.js";

let history = [];
let running = null;

async function submit() {
  if (running) return;
  const text = $("#question").value.trim();
  if (!text) return showProblem("Type a question first.");
  $("#question").value = "";
  showProblem();
  setRunning(new AbortController());
  const { signal } = running;
  const question = { text, image: await takeImage() };
  if (signal.aborted) return edit(question);
  await ask(question, signal);
  if (!signal.aborted) setRunning(null);
}

async function ask(question, signal) {
  const [key, maxTokens] = [$("#key").value.trim(), $("#max-tokens").valueAsNumber];
  const messages = [...history, userMessage(question)];
  const turn = new Turn(question, messages, () => edit(question));
  signal.onabort = () => turn.stop();
  showTurns();
  turn.scrollTo();
  try {
    const setup = await fetchSetup(key, signal);
    showModel(setup);
    turn.showSetup(setup);
    for await (const event of streamChat(setup, { messages, maxTokens, key }, signal)) {
      signal.throwIfAborted();
      turn.showEvent(event);
    }
    history = [...messages, { role: "assistant", content: turn.text }];
  } catch (error) {
    if (signal.aborted) return;
    if (!(error instanceof KeyError)) return turn.fail(error);
    turn.remove();
    showTurns();
    edit(question);
    showProblem(error.message);
    $("#key-field").hidden = false;
    $("#key").focus();
  }
}

function edit({ text, image }) {
  $("#question").value = text;
  setImage(image);
  $("#question").focus();
}

function stop() {
  if (!running) return;
  running.abort();
  setRunning(null);
}

function startOver() {
  stop();
  history = [];
  $("#turns").replaceChildren();
  showTurns();
  showProblem();
  $("main").focus();
}

function askExample(example) {
  const picture = $("img", example);
  $("main").focus(); // The example is about to be hidden.
  setImage(null);
  if (picture) chooseFile(download(picture.src));
  $("#question").value = $("span", example).textContent;
  $("#form").requestSubmit();
}

async function download(url) {
  return new File([await (await fetch(url)).blob()], url.split("/").pop());
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === $("#stop")) $("#ask").focus();
  $("#stop").hidden = !running;
  $("#ask").ariaDisabled = Boolean(running);
}

function showTurns() {
  const hasTurns = $("#turns").hasChildNodes();
  $("#welcome").hidden = hasTurns;
  $("#start-over").hidden = !hasTurns;
}

function showModel({ model }) {
  $("#model").textContent = model;
}

$("#form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});

$("#ask").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // A double click asks once.
});

$("#question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#form").requestSubmit();
});

$("#question").addEventListener("input", () => showProblem());
$("#stop").addEventListener("click", stop);
$("#start-over").addEventListener("click", startOver);
document.addEventListener("keydown", ({ key }) => key === "Escape" && stop());
for (const example of $(".examples").children) {
  example.addEventListener("click", () => running || askExample(example));
}

fetchSetup().then(showModel, (error) => {
  if (error instanceof KeyError) $("#key-field").hidden = false;
  else showProblem(error.message);
});
