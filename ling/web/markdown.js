// Shows Markdown that grows, at a cost that follows what is new and not the length so far. What later text cannot
// change is settled: its source is dropped and its elements are never visited again. The rest is patched in place, so
// selections and scrolled code blocks stay as they are.

import { parseBlocks } from "./markdown-tree.js";

// A paragraph has no parts to settle, so one past this many characters is shown in pieces until the text ends.
const LONGEST_LIVE_PARAGRAPH = 3000;

export class MarkdownView {
  #root;
  #shown = 0; // characters
  #pending = ""; // the source that is not settled
  #lastSettled = new WeakMap(); // a child, by its parent element
  #inPieces = false;

  constructor(root) {
    this.#root = root;
  }

  /** Each `text` must extend the one before. */
  show(text, ended) {
    if (ended && this.#inPieces) {
      [this.#shown, this.#pending, this.#lastSettled, this.#inPieces] = [0, "", new WeakMap(), false];
    }
    if (text.length === this.#shown) return;
    this.#pending += text.slice(this.#shown);
    this.#shown = text.length;
    const blocks = parseBlocks(this.#pending);
    this.#patch(this.#root, blocks);
    this.#settle(blocks);
    if (!ended && blocks.at(-1)?.tag === "p") this.#breakLongParagraph();
  }

  #patch(parent, nodes) {
    const settled = this.#lastSettled.get(parent);
    let old = settled ? settled.nextSibling : parent.firstChild;
    for (const node of nodes) {
      const isText = typeof node === "string";
      let current = old;
      if (old && (isText ? old.nodeType === Node.TEXT_NODE : old.localName === node.tag)) {
        old = old.nextSibling;
      } else {
        current = parent.insertBefore(isText ? new Text() : document.createElement(node.tag), old);
      }
      if (isText) patchText(current, node);
      else this.#patchElement(current, node);
    }
    while (old) {
      const next = old.nextSibling;
      old.remove();
      old = next;
    }
  }

  #patchElement(element, node) {
    node.element = element;
    if (!this.#lastSettled.get(element)) { // else a list would take its number from a later item
      for (const [name, value] of Object.entries(node.attributes)) {
        if (element.getAttribute(name) !== value) element.setAttribute(name, value);
      }
    }
    this.#patch(element, node.children);
  }

  #settle(blocks) {
    const lines = this.#pending.split(/(?<=\n|\r(?!\n))/);
    // Two whole lines fix where a block starts: "2" may yet become a list's item, and a table needs its second line.
    const hasFixedStart = ({ line }) => line + 2 < lines.length;
    const block = blocks.findLast(hasFixedStart);
    if (!block) return;
    const part = block.parts?.findLast(hasFixedStart);
    for (const { element } of part ? [block, part] : [block]) {
      this.#lastSettled.set(element.parentNode, element.previousSibling);
    }
    const opening = part ? lines.slice(block.line, block.parts[0].line) : []; // a fence, or a table's head
    this.#pending = [...opening, ...lines.slice((part ?? block).line)].join("");
  }

  #breakLongParagraph() {
    const text = this.#pending;
    if (text.length - text.lastIndexOf("\n\n") <= LONGEST_LIVE_PARAGRAPH) return;
    const cut = Math.max(text.search(/\S{0,40}$/), 0);
    this.#pending = `${text.slice(0, cut)}\n\n${text.slice(cut)}`;
    this.#inPieces = true;
  }
}

function patchText(node, text) {
  const old = node.data;
  if (!text.startsWith(old)) node.data = text;
  else if (text !== old) node.appendData(text.slice(old.length));
}
