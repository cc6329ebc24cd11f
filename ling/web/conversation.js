// One chat's turns and the request that extends them. Fires "change", and "end" with each turn that ends by itself.
//
// A turn is {prompt, reasoning, answer, ending, error, usage, firstTokenMs, tokensPerSecond}. Its `ending` is "stop",
// "length", "context", "stopped" or "error", and is missing if the answer is streaming or the page was left meanwhile.

import { streamChat } from "./api.js";
import { settings } from "./settings.js";
import { loadTurns, onSavedByAnotherTab, saveTurns } from "./storage.js";

const SAVE_EVERY_MS = 1000;
const SHORTEST_TIMING_MS = 20; // over less, a rate would measure the network's bunching

export class Conversation extends EventTarget {
  turns = [];
  #cleared = null;
  #request = null; // the AbortController of the last turn, while it streams
  #revision = 0;
  #saveTimer = null;

  constructor(number) {
    super();
    this.number = number;
    onSavedByAnotherTab(number, () => this.load());
    addEventListener("beforeunload", () => this.busy && this.#save());
  }

  get busy() {
    return this.#request !== null;
  }

  get canUndoClear() {
    return this.#cleared !== null;
  }

  async load() {
    const revision = this.#revision;
    const turns = await loadTurns(this.number);
    if (this.busy || revision !== this.#revision) return;
    this.turns = turns;
    this.dispatchEvent(new Event("change"));
  }

  send(prompt) {
    this.stop();
    this.#cleared = null;
    this.#ask(prompt, this.turns);
  }

  regenerate() {
    this.stop();
    if (this.turns.length) this.#ask(this.turns.at(-1).prompt, this.turns.slice(0, -1));
  }

  stop() {
    if (this.busy) this.#end("stopped");
  }

  clear() {
    this.stop();
    if (!this.turns.length) return;
    [this.turns, this.#cleared] = [[], this.turns];
    this.#changed();
  }

  undoClear() {
    [this.turns, this.#cleared] = [this.#cleared, null];
    this.#changed();
  }

  async #ask(prompt, earlier) {
    const turn = { prompt, reasoning: "", answer: "" };
    const messages = messagesFor(earlier, prompt);
    const { signal } = (this.#request = new AbortController());
    this.turns = [...earlier, turn];
    this.#changed();

    let ending;
    try {
      ending = await this.#receive(turn, messages, settings.length, signal).catch((error) => {
        // The prompt fits but the limit does not: then the context is the tighter limit.
        if (error.code !== "context_length_exceeded" || error.param !== "max_tokens") throw error;
        return this.#receive(turn, messages, null, signal);
      });
    } catch (error) {
      if (signal.aborted) return;
      turn.error = { code: error.code, message: error.message };
      ending = "error";
    }
    if (signal.aborted) return;
    this.#end(ending);
    this.dispatchEvent(new CustomEvent("end", { detail: turn }));
  }

  /** Streams the answer into `turn`, and gives its ending. */
  async #receive(turn, messages, limit, signal) {
    const fields = { messages, temperature: settings.temperature, max_tokens: limit };
    const sent = performance.now();
    let first, finishReason;
    await streamChat(fields, settings.key, signal, ({ choices: [choice], usage }) => {
      turn.usage = usage;
      if (!choice) return;
      turn.reasoning += choice.delta.reasoning_content ?? "";
      turn.answer += choice.delta.content ?? "";
      finishReason = choice.finish_reason;

      const now = { ms: performance.now(), tokens: usage.completion_tokens };
      first ??= now;
      turn.firstTokenMs = first.ms - sent;
      if (now.ms - first.ms >= SHORTEST_TIMING_MS) {
        turn.tokensPerSecond = (1000 * (now.tokens - first.tokens)) / (now.ms - first.ms);
      }
      this.#saveTimer ??= setTimeout(() => this.#save(), SAVE_EVERY_MS);
      this.dispatchEvent(new Event("change"));
    });
    if (finishReason !== "length") return "stop";
    return turn.usage.completion_tokens === limit ? "length" : "context";
  }

  #end(ending) {
    this.#request.abort();
    this.#request = null;
    this.turns.at(-1).ending = ending;
    this.#changed();
  }

  #changed() {
    this.#revision++;
    this.#save();
    this.dispatchEvent(new Event("change"));
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    saveTurns(this.number, this.turns);
  }
}

/** A prompt that got no answer is left out: roles must alternate, and one refused as too long would block the chat. */
function messagesFor(turns, prompt) {
  const messages = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const turn of turns.filter(({ answer }) => answer)) {
    messages.push({ role: "user", content: turn.prompt }, { role: "assistant", content: turn.answer });
  }
  return [...messages, { role: "user", content: prompt }];
}
