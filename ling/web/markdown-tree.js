// Markdown as a tree of {tag, attributes, children}, whose leaves are strings. No HTML is made or parsed: tags come
// from the parser's own rules, and the one attribute that holds a model's words is a checked link.
//
// Parsing can start again at a block's `line`, with the lines of its `opening` (a table's head) put first. It can also
// at each of a fence's `parts`, which are runs of lines.

import MarkdownIt from "./vendor/markdown-it.js";

const CODE_LINES_A_PART = 20;
// A browser lays out a whole list or table again when it grows, so long ones become several.
const ITEMS_A_LIST = 20;
const ROWS_A_TABLE = 50;

// An image would be fetched unasked. A link definition would change text that has already been shown.
const parser = new MarkdownIt({ html: false, linkify: true }).disable(["image", "reference"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // "setup.py" is not a site
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

/** If `source` starts within a numbered list, `firstNumber` is the number that it has reached. */
export function parseBlocks(source, firstNumber) {
  const blocks = nest(parser.parse(source, {}));
  if (firstNumber && blocks[0]?.tag === "ol") blocks[0].attributes.start = firstNumber;
  return blocks.flatMap((block) => {
    if (block.tag === "ul" || block.tag === "ol") return splitList(block);
    return block.tag === "table" && block.children[1] ? splitTable(block) : block;
  });
}

function splitList({ tag, attributes, children }) {
  return runsOf(children, ITEMS_A_LIST, (items, index) => {
    const start = Number(attributes.start) + index;
    const numbering = { start: String(start), class: start + items.length > 1000 ? "thousands" : "" };
    return node(tag, tag === "ol" ? numbering : {}, items, items[0].line);
  });
}

function splitTable({ children: [head, body], line }) {
  return runsOf(body.children, ROWS_A_TABLE, (rows, index) => {
    const table = node("table", {}, [head, node("tbody", {}, rows)], line);
    return index ? { ...table, line: rows[0].line, opening: [line, line + 1] } : table;
  });
}

function runsOf(items, size, make) {
  const runs = [];
  for (let index = 0; index < items.length; index += size) runs.push(make(items.slice(index, index + size), index));
  return runs;
}

function nest(tokens) {
  const stack = [node("")];
  for (const token of tokens) {
    const { children } = stack.at(-1);
    if (token.nesting === 1) {
      stack.push(node(token.tag, attributesOf(token), [], token.map?.[0]));
      children.push(stack.at(-1));
    } else if (token.nesting === -1) {
      stack.pop();
    } else {
      for (const leaf of leavesOf(token)) children.push(leaf);
    }
  }
  return stack[0].children;
}

function attributesOf(token) {
  switch (token.tag) {
    case "a":
      return { href: token.attrGet("href"), target: "_blank", rel: "noopener noreferrer" };
    case "ol":
      return { start: String(token.attrGet("start") ?? 1) };
    case "th":
    case "td":
      return { class: token.attrGet("style")?.replace("text-align:", "") ?? "left" };
  }
  return {};
}

function leavesOf(token) {
  switch (token.type) {
    case "inline":
      return nest(token.children);
    case "code_inline":
      return [node("code", {}, [token.content])];
    case "softbreak":
    case "hardbreak":
      return [node("br")];
    case "hr":
      return [node("hr", {}, [], token.map[0])];
    case "fence":
    case "code_block":
      return [codeBlock(token)];
  }
  return token.content ? [token.content] : [];
}

function codeBlock({ type, content, info, map: [line] }) {
  const lines = content.replace(/\n$/, "").split("\n");
  const parts = runsOf(lines, CODE_LINES_A_PART, (run, index) => ({
    ...node("span", {}, [`${run.join("\n")}\n`], line + 1 + index),
    opening: [line],
  }));
  const language = node("span", {}, [info.trim().split(/\s/)[0] || "text"]);
  const caption = node("figcaption", {}, [language, node("button", { class: "copy", "aria-label": "Copy code" })]);
  const block = node("figure", {}, [caption, node("pre", { dir: "ltr" }, [node("code", {}, parts)])], line);
  return type === "fence" ? { ...block, parts } : block;
}

function node(tag, attributes = {}, children = [], line = undefined) {
  return { tag, attributes, children, line };
}
