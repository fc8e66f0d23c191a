// The rounds of a turn's search. The style sheet hides rejected text until the user asks for it.

import { $, copyOf, figure } from "./dom.js";

export function showRound(search, round) {
  const { sentence, alpha, floor, candidates } = round;
  const table = copyOf("#round");
  $(".name", table).textContent = `Sentence ${sentence}`;
  if (candidates.length) {
    const floorText = floor === null ? "off" : figure(floor);
    $(".terms", table).textContent = `α = ${Number(alpha.toFixed(3))}, floor ${floorText}`;
  }
  $("tbody", table).append(...candidates.map((candidate) => rowOf(candidate, round)));
  if (!candidates.some(({ kept }) => kept)) {
    $(".note", table).textContent = candidates.length
      ? "No candidate was above the floor."
      : "The model wrote nothing.";
  }
  $(".rounds", search).append(table);
  if (candidates.some(({ kept, text }) => !kept && text)) $(".reveal", search).hidden = false;
  search.hidden = false;
}

function rowOf({ text, reward, relevance, ends_answer, kept }, { alpha, floor }) {
  const row = copyOf("#candidate");
  const floored = floor !== null && reward <= floor;
  row.className = kept ? "kept" : "rejected";
  $(".fate", row).textContent = kept ? "Kept" : floored ? "Under the floor" : "Not kept";
  $(".text", row).textContent = text?.trim();
  $(".ends", row).hidden = !ends_answer;
  $(".reward", row).textContent = figure(reward);
  $(".relevance", row).textContent = figure(relevance);
  $(".total", row).textContent = figure(reward + alpha * (relevance ?? 0));
  return row;
}
