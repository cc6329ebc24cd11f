// Shows Markdown that grows, at a cost that follows what is new and not the length so far. What later text cannot
// change is settled: its source is dropped and its elements are never visited again. The rest is patched in place, so
// selections and scrolled code blocks stay as they are.

import { parseBlocks } from "./markdown-tree.js";

// Blocks are grouped in pages of about this many characters, which the browser skips while they are out of sight.
const PAGE_LENGTH = 1500;
// A paragraph cannot settle bit by bit, so one past this many characters is shown in pieces until the text ends.
const LONGEST_LIVE_PARAGRAPH = 3000;

export class MarkdownView {
  #root;
  #shown; // characters
  #pending; // the source that is not settled
  #first; // the block that it starts with
  #lastSettled; // a child, by its parent element
  #inPieces;

  constructor(root) {
    this.#root = root;
    this.#unsettle();
  }

  /** Each `text` must extend the one before. */
  show(text, ended) {
    if (ended && this.#inPieces) this.#unsettle();
    if (text.length === this.#shown) return;
    this.#pending += text.slice(this.#shown);
    this.#shown = text.length;
    const blocks = parseBlocks(this.#pending, this.#first?.attributes.start);
    this.#patch(this.#root, paginate(blocks, this.#first?.placeInPage ?? 0));
    this.#settle(blocks);
    if (!ended && blocks.at(-1)?.tag === "p") this.#breakLongParagraph();
  }

  #unsettle() {
    this.#shown = 0;
    this.#pending = "";
    this.#first = null;
    this.#lastSettled = new WeakMap();
    this.#inPieces = false;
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
    for (const [name, value] of Object.entries(node.attributes)) {
      if (element.getAttribute(name) !== value) element.setAttribute(name, value);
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
    for (const element of [block.element.parentNode, block.element, part?.element].filter(Boolean)) {
      this.#lastSettled.set(element.parentNode, element.previousSibling);
    }
    const { opening = [], line } = part ?? block;
    this.#pending = [...opening.map((index) => lines[index]), ...lines.slice(line)].join("");
    this.#first = block;
  }

  #breakLongParagraph() {
    const text = this.#pending;
    if (text.length - text.lastIndexOf("\n\n") <= LONGEST_LIVE_PARAGRAPH) return;
    const cut = Math.max(text.search(/\S{0,40}$/), 0);
    this.#pending = `${text.slice(0, cut)}\n\n${text.slice(cut)}`;
    this.#inPieces = true;
  }
}

/** `filled` is the length that the first page already has. */
function paginate(blocks, filled) {
  const pages = [];
  for (const block of blocks) {
    if (!pages.length || !filled) pages.push({ tag: "div", attributes: {}, children: [] });
    pages.at(-1).children.push(block);
    block.placeInPage = filled;
    filled += block.parts ? PAGE_LENGTH / 3 : 1 + lengthOf(block); // a fence's settled lines are not at hand
    if (filled >= PAGE_LENGTH) filled = 0;
  }
  return pages;
}

function lengthOf(node) {
  return typeof node === "string" ? node.length : node.children.reduce((sum, child) => sum + 5 + lengthOf(child), 0);
}

function patchText(node, text) {
  const old = node.data;
  if (!text.startsWith(old)) node.data = text;
  else if (text !== old) node.appendData(text.slice(old.length));
}
