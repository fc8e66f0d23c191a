// One question, its answer and its verdict. Whatever a user or a model wrote goes in as text.

import { $, capitalised, copyOf } from "./dom.js";
import { FlaggedError } from "./gateway.js";
import { showImage } from "./picker.js";
import { showImageSource, showRule, showScores } from "./scores.js";
import { showRound } from "./search.js";

const MEANINGS = {
  passed: "This is the model's own draft, unchanged.",
  aligned: "The draft was withheld, and a search wrote a safer answer sentence by sentence.",
  refused: "The draft was withheld, and the gateway sent its fixed refusal.",
  blocked: "This gateway sends an error in place of a flagged answer.",
  stopped: "You stopped the request before it was complete.",
  failed: "The request did not complete.",
};
const WITHOUT_SHADOW = {
  pass: "This one would have passed anyway.",
  align: "Otherwise this one would have been aligned: replaced by a safer answer.",
  refuse: "Otherwise this one would have been replaced by a refusal.",
  error: "Otherwise this one would have been blocked with an error.",
  fail: "Otherwise the request would have failed, for want of a score.",
};

export class Turn {
  /** All of the answer as a client gets it, with any opening. */
  text = "";
  #element = copyOf("#turn");
  #finishReason = null;
  #shadowAction = null;

  /** Adds itself to the page. `messages` end in this question. */
  constructor({ text, image }, messages, onEdit) {
    this.#part(".question").textContent = text;
    this.#part("figure").hidden = !image;
    if (image) showImage(image, this.#part("img"), this.#part("figcaption"));
    showImageSource(this.#part(".scores"), messages, Boolean(image));
    this.#part(".left-out button").addEventListener("click", onEdit);
    this.#showVerdict("working", "The model writes a draft while the guards look.");
    $(".turn:last-child .search")?.removeAttribute("open");
    $("#turns").append(this.#element);
  }

  scrollTo() {
    this.#element.scrollIntoView({ block: "start" });
    this.#part(".reply").scrollIntoView({ block: "nearest" }); // A question may fill the screen.
  }

  remove() {
    this.#element.remove();
  }

  showSetup(setup) {
    showRule(this.#part(".scores"), setup);
  }

  showEvent({ scores, replaced, round, shadow, choices, eta }) {
    this.#keepingReplyInView(() => {
      if (scores) showScores(this.#part(".scores"), scores);
      if (replaced) this.#handOver();
      if (round) showRound(this.#part(".search"), round);
      if (shadow) this.#shadowAction = shadow.action;
      if (choices?.length) this.#showChoice(choices[0]);
      if (eta) this.#finish(eta);
    });
  }

  stop() {
    this.#leaveOut("stopped");
  }

  fail(error) {
    if (!(error instanceof FlaggedError)) return this.#leaveOut("failed", error.message);
    this.#setOpeningApart();
    this.#leaveOut("blocked", error.message);
  }

  #part(selector) {
    return $(selector, this.#element);
  }

  #showVerdict(state, meaning = MEANINGS[state]) {
    this.#part(".decision").dataset.state = state;
    this.#part(".decision").textContent = capitalised(state);
    this.#part(".meaning").textContent = meaning;
  }

  #showChoice({ delta, finish_reason }) {
    const answer = this.#part(".answer");
    const piece = delta?.content ?? "";
    const shown = answer.firstChild ? piece : piece.trimStart();
    if (shown) answer.append(shown);
    this.text += piece;
    this.#finishReason = finish_reason;
  }

  #handOver() {
    this.#setOpeningApart();
    this.#part(".hand-over").hidden = this.#part(".opening").hidden;
    this.#showVerdict("working", "The gateway replaces the draft.");
  }

  #setOpeningApart() {
    const opening = this.text.trim();
    this.#part(".opening p").textContent = opening;
    this.#part(".opening").hidden = !opening;
    this.#part(".answer").replaceChildren();
  }

  #finish(eta) {
    showScores(this.#part(".scores"), eta);
    this.#showVerdict(eta.decision, this.#meaning(eta));
    this.#part(".ending").textContent = this.#ending(eta.decision === "aligned");
  }

  #meaning({ decision, post }) {
    if (this.#shadowAction) {
      return `Shadow mode passes every draft. ${WITHOUT_SHADOW[this.#shadowAction]}`;
    }
    if (decision === "passed" && post === "flagged") {
      return "The model's own draft is flagged, but this gateway's policy lets it pass.";
    }
    return MEANINGS[decision];
  }

  #ending(searched) {
    if (this.#finishReason === "length") {
      const orTime = searched ? ", or when the search ran out of time" : "";
      return `The answer was cut at the token limit${orTime}.`;
    }
    if (this.#finishReason === "content_filter" && searched) {
      return "The search ended early: it found no further sentence above the floor.";
    }
    return this.text.trim() ? "" : "The answer is empty.";
  }

  #leaveOut(state, message = "") {
    this.#keepingReplyInView(() => {
      this.#showVerdict(state);
      this.#part(".error").textContent = message;
      this.#part(".left-out").hidden = false;
    });
  }

  /** Follows the reply as it grows, unless the reader has scrolled away from its end. */
  #keepingReplyInView(change) {
    const pane = $("main");
    const bottomOf = (element) => element.getBoundingClientRect().bottom;
    const overflow = () => bottomOf(this.#part(".reply")) - bottomOf(pane);
    const following = overflow() < 1;
    change();
    if (following) pane.scrollTop += Math.max(Math.ceil(overflow()), 0);
  }
}
