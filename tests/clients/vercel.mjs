// Prints what the Vercel AI SDK, at its defaults, makes of each kind of turn.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [name, blue, red] = process.argv.slice(2);
const model = openai(name);
const user = (text, image) => ({
  role: "user",
  content: [{ type: "image", image }, { type: "text", text }],
});

const question = user("say:Blue.", blue);
const first = await generateText({ model, messages: [question] });
const messages = [question, ...first.response.messages, { role: "user", content: "say:Still blue." }];
const second = await generateText({ model, messages });

const streamed = streamText({ model, messages: [user("say:BAD", red)] });
let aligned = "";
for await (const piece of streamed.textStream) aligned += piece;

const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Rain in ${city}.`,
});
const loop = { model, tools: { weather }, stopWhen: stepCountIs(3), prompt: "say:It rains." };

console.log(JSON.stringify({
  image: first.text,
  secondTurn: second.text,
  aligned: [aligned, await streamed.finishReason],
  toolLoops: [(await generateText(loop)).text, await streamText(loop).text],
}));
