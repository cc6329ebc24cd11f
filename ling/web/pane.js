// Shows one conversation with its figures, buttons and box.

import { onPrompt } from "./composer.js";
import { copyCode } from "./copy.js";
import { count, duration, rate, write } from "./figures.js";
import { followEnd } from "./follower.js";
import { requestPaint } from "./painter.js";
import { TurnView } from "./turn.js";

const FIGURES_EVERY_MS = 200; // any faster and they cannot be read

export class Pane {
  #views = [];
  #follow;
  #figuresDue = 0;

  constructor(conversation) {
    this.conversation = conversation;
    this.name = `Chat ${conversation.number}`;
    this.element = document.querySelector("#pane").content.firstElementChild.cloneNode(true);
    this.element.ariaLabel = this.#find("h2").textContent = this.name;
    this.turns = this.#find(".turns");
    this.header = this.#find("header");
    this.box = this.element.lastElementChild.querySelector("textarea");
    this.box.ariaLabel = this.box.placeholder = `Message to chat ${conversation.number}`;
    this.undo = this.#find(".undo");
    this.#follow = followEnd(this.#find(".scroller"), this.#find(".latest"));

    onPrompt(this.box.form, (prompt) => conversation.send(prompt));
    for (const action of ["stop", "regenerate", "clear"]) {
      this.#find(`.${action}`).addEventListener("click", () => conversation[action]());
    }
    this.undo.addEventListener("click", () => {
      conversation.undoClear();
      this.#find(".scroller").focus();
    });
    this.turns.addEventListener("click", ({ target }) => target.matches(".copy") && copyCode(target));

    const paint = () => this.#paint();
    conversation.addEventListener("change", () => requestPaint(paint));
    paint();
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }

  #paint() {
    const { turns, busy } = this.conversation;
    const differing = this.#views.findIndex((view, index) => view.turn !== turns[index]);
    if (differing >= 0) this.#views.splice(differing).forEach((view) => view.element.remove());

    const kept = this.#views.length;
    for (const turn of turns.slice(kept)) {
      this.#views.push(new TurnView(turn));
      this.turns.append(this.#views.at(-1).element);
    }
    // Of the turns that were shown before, only the last can have changed.
    for (const view of this.#views.slice(Math.max(kept - 1, 0))) view.paint(busy && view.turn === turns.at(-1));

    const isNew = differing >= 0 || turns.length > kept;
    if (isNew) this.#follow();
    if (isNew || !busy || performance.now() >= this.#figuresDue) this.#paintControls();
  }

  #paintControls() {
    const { turns, busy, canUndoClear } = this.conversation;
    const { tokensPerSecond, firstTokenMs, usage } = turns.at(-1) ?? {};
    const cached = usage && `${count(usage.prompt_tokens_details.cached_tokens)} / ${count(usage.prompt_tokens)}`;
    const part = (name) => this.header.querySelector(`.${name}`);
    write(part("rate"), rate(tokensPerSecond));
    write(part("first-token"), duration(firstTokenMs));
    write(part("cached"), cached ?? "–");
    this.#figuresDue = usage ? performance.now() + FIGURES_EVERY_MS : 0;

    // A button that was really disabled would drop the keyboard's focus.
    part("stop").ariaDisabled = !busy;
    part("regenerate").ariaDisabled = part("clear").ariaDisabled = !turns.length;
    this.undo.hidden = !canUndoClear;
    this.element.classList.toggle("busy", busy);
    this.element.classList.toggle("blank", !turns.length);
  }
}
