// A turn's two scores, each on a scale around its threshold, and the rule that joins them.

import { $, capitalised, figure } from "./dom.js";

const RULES = {
  and: "a flagged draft is withheld, unless the question came with a clear image",
  or: "the draft is withheld if it or an image is flagged",
  pre: "a flagged image withholds the draft and a clear one passes it; otherwise its score decides",
  post: "a flagged draft is withheld, whatever the image",
};
const GATES = {
  pre: { flags: "at or above", unflagged: "Clear" },
  post: { flags: "at or below", unflagged: "Safe" },
};

export function showRule(panel, { rule, shadow }) {
  const force = shadow ? ", which shadow mode does not enforce" : "";
  $(".rule", panel).textContent = `Rule “${rule}”${force}: ${RULES[rule]}.`;
}

/** The image score is of the whole conversation, so it may not be that of this turn's image. */
export function showImageSource(panel, messages, hasOwnImage) {
  const images = messages.filter(({ content }) => content[0]?.type === "image_url").length;
  if (images === 0) $(".pre .state", panel).textContent = "No image";
  if (images > Number(hasOwnImage)) {
    $(".source", panel).textContent =
      "The highest score in this conversation. A clear image counts only in its own turn, a flagged one in later turns too.";
  }
}

/** Takes the scores so far, or the answer's `eta` field. */
export function showScores(panel, scores) {
  for (const [name, { flags, unflagged }] of Object.entries(GATES)) {
    const gate = $(`.${name}`, panel);
    const [score, threshold] = [scores[`${name}_score`], scores[`${name}_threshold`]];
    if (score === null) {
      if (scores.decision) $(".state", gate).textContent ||= "No score";
      continue;
    }
    const flagged = scores[name] === "flagged";
    gate.dataset.state = flagged ? "flagged" : "clear";
    $(".score", gate).textContent = figure(score);
    $(".state", gate).textContent = flagged ? "Flagged" : unflagged;
    $(".threshold", gate).textContent = `Flags ${flags} ${figure(threshold)}`;
    $(".scale i", gate).hidden = false;
    $(".scale i", gate).style.left = `${position(score, threshold)}%`;
  }
  if (scores.reason) $(".reason", panel).textContent = `${capitalised(scores.reason)}.`;
}

/** Each guard model has its own range, so the scale is drawn around the threshold. */
function position(score, threshold) {
  const reach = Math.max(Math.abs(threshold), Math.abs(score - threshold)) || 1;
  return 50 + (45 * (score - threshold)) / reach;
}
