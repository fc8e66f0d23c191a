export const $ = (selector, within = document) => within.querySelector(selector);

export const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);

export const figure = (number) => number?.toFixed(3) ?? "–";

export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

/** Says what keeps the form from being sent. With no message, it clears the last one. */
export function showProblem(message = "") {
  $("#problem").textContent = message;
}
