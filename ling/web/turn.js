// Shows one prompt, its answer, and why the answer ended if that needs saying.

import { count, write } from "./figures.js";
import { MarkdownView } from "./markdown.js";

export class TurnView {
  constructor(turn) {
    this.turn = turn;
    this.element = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
    this.element.querySelector(".prompt").textContent = turn.prompt;
    this.details = this.element.querySelector("details");
    this.reasoning = new MarkdownView(this.details.querySelector(".reasoning"));
    this.answer = new MarkdownView(this.element.querySelector(".answer"));
    this.note = this.element.querySelector(".note");
  }

  paint(streaming) {
    const { turn } = this;
    const state = streaming ? "streaming" : (turn.ending ?? "unfinished");
    if (this.element.dataset.state !== state) this.element.dataset.state = state;
    if (turn.reasoning && this.details.hidden) Object.assign(this.details, { hidden: false, open: streaming });
    this.reasoning.show(turn.reasoning, !streaming);
    this.answer.show(turn.answer, !streaming);
    write(this.note, streaming ? "" : noteOn(turn));
  }
}

export function noteOn({ ending, error, usage, answer }) {
  switch (ending) {
    case "stop":
      return answer.trim() ? "" : "The model gave an empty answer.";
    case "stopped":
      return "Stopped.";
    case "length":
      return `Cut off at the limit of ${count(usage.completion_tokens)} tokens, which Settings can raise.`;
    case "context":
      return `The context is full at ${count(usage.total_tokens)} tokens. Clear this chat to go on.`;
    case "error":
      if (error.code === "invalid_api_key") return "The server needs its API key. Enter it in Settings, then regenerate.";
      if (error.code !== "context_length_exceeded") return error.message;
      return `The context is full. Clear this chat or send less. ${error.message.replace(` (${error.code})`, "")}`;
  }
  return "Unfinished: the page was left, or another tab is still receiving this answer.";
}
