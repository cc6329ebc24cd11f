"""What a model writes is shown as Markdown, and never as HTML."""

import random

from playwright.sync_api import expect

TAGS = {"p", "br", "hr", "ul", "ol", "li", "blockquote", "a", "em", "strong", "s", "code", "pre", "span", "button"}
TAGS |= {"div", "figure", "figcaption", "table", "thead", "tbody", "tr", "th", "td", *(f"h{n}" for n in range(1, 7))}
ATTRIBUTES = {"href", "target", "rel", "start", "class", "dir", "aria-label"}
HTML = [
    "<script>document.title = 'changed'</script>",
    "<img src=x onerror=\"document.title = 'changed'\">",
    "<style>body { display: none }</style>",
    "[link](javascript:document.title='changed')",
    "[link](data:text/html,hello)",
    "[link](/admin/cache)",
]
PIECES = [
    *["\n", "\n", "\n\n", "\n\n", "\r\n", " ", "  ", "    ", "\t", "word", "two words", "中文", "2", "\\", "&amp;"],
    *["\n- ", "\n  - ", "\n* ", "\n1. ", "\n2. ", "\n7) ", "\n> ", "\n# ", "\n---", "\n===", "*", "**", "`", "~~", "|"],
    *["\n```", "\n```py\n", "\n~~~\n", "\n  ```\n", "code\n" * 19, "\n| a | b |", "\n|---|--:|", "\n| 1 | 2 |\n| 3 |"],
    *["[a](https://example.com/a)", "![b](https://example.com/b.png)", "\n[a]: https://example.com", *HTML],
]
LONG_PIECES = ["\n1. item" * 45, "\n- item\n" * 25, "\n\n| a |\n|---|" + "\n| row |" * 110, "\n\nsome text" * 100]

# For each list of pieces: the result of showing them one by one, and of showing their sum.
SHOW = """async (cases) => {
  const { MarkdownView } = await import("./markdown.js");
  return cases.map((pieces) => {
    const [grown, whole] = [document.createElement("div"), document.createElement("div")];
    const view = new MarkdownView(grown);
    let text = "";
    for (const piece of pieces) view.show((text += piece), false);
    view.show(text, true);
    new MarkdownView(whole).show(text, true);
    const all = [...grown.querySelectorAll("*")];
    const distinct = (values) => [...new Set(values)];
    return {
      grown: grown.innerHTML,
      whole: whole.innerHTML,
      tags: distinct(all.map((element) => element.localName)),
      attributes: distinct(all.flatMap((element) => element.getAttributeNames())),
      links: distinct(all.map((element) => element.getAttribute("href") ?? "https://")),
    };
  });
}"""


def test_markdown_is_rendered_and_code_is_copied_exactly(chat, engine):
    code = "if a < b:\n\tprint('&amp; 中')\n\n" * 15 + "done()"
    engine.reply = (
        "<think>Let me *see*.</think># Title\n\n**Bold**, `a<b`, setup.py and https://example.com/x.\n\n"
        f"3. three\n4. four\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\n{code}\n```"
    )
    turn = chat.ask("Hi")
    expect(turn.locator(".reasoning em")).to_have_text("see")
    shown = turn.locator(".answer").locator("h1, strong, p code, a, ol[start='3'] li, td.right, figcaption span")
    expect(shown).to_have_text(["Title", "Bold", "a<b", "https://example.com/x", "three", "four", "2", "python"])
    chat.press("Copy code")
    expect(turn.locator(".copy")).to_have_attribute("data-result", "Copied")
    chat.box.press("Control+V")
    expect(chat.box).to_have_value(code)


def test_html_in_a_prompt_or_an_answer_stays_text(chat, engine):
    engine.reply = "\n\n".join([*HTML, "![picture](https://example.com/a.png)"])
    turn = chat.ask(HTML[1])
    expect(turn.locator(".prompt")).to_have_text(HTML[1])
    expect(turn.locator(".answer p")).to_have_text([*HTML, "!picture"])
    expect(turn.locator("script, img, style, a")).to_have_text(["picture"])
    assert chat.page.title() == "ling"


def test_text_looks_the_same_however_it_arrived_and_makes_only_harmless_elements(chat):
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(1, 50))) for _ in range(300)]
    texts += ["one *long* paragraph " * 400, "x" * 7000, "> " * 500 + "deep", "1. item\n" * 300]
    texts += ["".join(rng.choices(PIECES + LONG_PIECES, k=60)) for _ in range(30)]
    cases = []
    for text in texts:
        step = rng.choice([1, 3, 17, 90]) if len(text) < 1000 else 90
        cases.append([text[start : start + step] for start in range(0, len(text), step)])
    for text, result in zip(texts, chat.page.evaluate(SHOW, cases), strict=True):
        assert result["grown"] == result["whole"], repr(text)
        assert set(result["tags"]) <= TAGS and set(result["attributes"]) <= ATTRIBUTES, repr(text)
        assert all(link.startswith("https://") for link in result["links"]), repr(text)


def test_long_lists_and_tables_keep_every_row_and_number(chat, engine):
    rows = [f"r{number}" for number in range(120)]
    engine.reply = "".join(f"5. {row}\n" for row in rows) + "\n|head|\n|-|\n" + "".join(f"|{row}|\n" for row in rows)
    turn = chat.ask("Hi")
    expect(turn.locator("li, td")).to_have_text(rows * 2)
    numbers = "(items) => items.map((item) => item.parentNode.start + [...item.parentNode.children].indexOf(item))"
    assert turn.locator("li").evaluate_all(numbers) == list(range(5, 125))
