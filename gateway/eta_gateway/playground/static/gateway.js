// Calls to the gateway. Each failure is an Error whose message can be shown as it is.

/** The key is missing, wrong, or not allowed to use the playground. */
export class KeyError extends Error {}

/** The gateway's policy answers a flagged draft with an error. */
export class FlaggedError extends Error {}

export async function fetchSetup(key, signal) {
  return (await call("setup", key, { signal })).json();
}

export function userMessage({ text, image }) {
  const images = image ? [{ type: "image_url", image_url: { url: image.dataUrl } }] : [];
  return { role: "user", content: [...images, { type: "text", text }] };
}

/** Yields the stream's events: OpenAI's chunks, and those that trace.py adds. */
export async function* streamChat(setup, { messages, maxTokens, key }, signal) {
  const request = { model: setup.model, messages, max_tokens: maxTokens, temperature: 0 };
  const body = new Blob([JSON.stringify({ ...request, stream: true })]);
  if (body.size > setup.max_body_bytes) {
    const limit = setup.max_body_bytes.toLocaleString("en");
    const advice = messages.length > 1 ? "Start over, or send less." : "Send less.";
    throw new Error(`The request is over this gateway's limit of ${limit} bytes. ${advice}`);
  }
  const response = await call("chat?rejected=true", key, { method: "POST", body, signal });

  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw errorFrom(event.error);
    yield event;
  }
  throw new Error("The connection broke before the answer was complete.");
}

async function call(path, key, options) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The gateway cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The gateway does not accept this key." : "Enter an API key.");
  }
  const { error } = await response.json().catch(() => ({}));
  if (!error?.message) throw new Error(`The gateway answered with status ${response.status}.`);
  throw response.status === 403 ? new KeyError(error.message) : errorFrom(error);
}

function errorFrom({ code, message, param }) {
  if (code === "content_filter") return new FlaggedError(message);
  // A path such as messages[0].content[0] means nothing to someone who filled in a form.
  return new Error(message.replace(`${param}: `, ""));
}

/** Ends when the connection does, however it does. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
