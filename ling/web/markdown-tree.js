// Markdown as a tree of {tag, attributes, children}, whose leaves are strings. No HTML is made or parsed: tags come
// from the parser's own rules, and the one attribute that holds a model's words is a checked link.
//
// Blocks also have `line`, where they start in the source. A block that can grow long has `parts`: its items, rows or
// runs of code lines, each with a `line`.

import MarkdownIt from "./vendor/markdown-it.js";

const CODE_LINES_A_PART = 20;

// An image would be fetched unasked. A link definition would change text that has already been shown.
const parser = new MarkdownIt({ html: false, linkify: true }).disable(["image", "reference"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // "setup.py" is not a site
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

export function parseBlocks(source) {
  const blocks = nest(parser.parse(source, {}));
  for (const block of blocks) {
    if (block.tag === "ul" || block.tag === "ol") block.parts = block.children;
    if (block.tag === "table") block.parts = block.children[1]?.children;
  }
  return blocks;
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
  const parts = [];
  for (let start = 0; start < lines.length; start += CODE_LINES_A_PART) {
    const text = lines.slice(start, start + CODE_LINES_A_PART).join("\n");
    parts.push(node("span", {}, [`${text}\n`], line + 1 + start));
  }
  const language = node("span", {}, [info.trim().split(/\s/)[0] || "text"]);
  const caption = node("figcaption", {}, [language, node("button", { class: "copy", "aria-label": "Copy code" })]);
  const block = node("figure", {}, [caption, node("pre", { dir: "ltr" }, [node("code", {}, parts)])], line);
  return type === "fence" ? { ...block, parts } : block;
}

function node(tag, attributes = {}, children = [], line = undefined) {
  return { tag, attributes, children, line };
}
