"""How smooth the page is with eight panes at 2,000 tokens a second each: `python -m tests.web.benchmark`.

The real application runs in a process of its own, over an engine that hands every stream 8 tokens each 4 ms.
"""

import multiprocessing
import statistics
import tempfile
import threading
import time

from ling.engine.request import Update
from ling.engine.stats import Stats
from ling.text.tokenizer import load_tokenizer
from tests.api.scripted import ScriptedEngine, Served
from tests.web.browser import Chat, chromium

PANES, TOKENS_A_SECOND, TOKENS = 8, 2000, 30_000
LAUNCH_SECONDS = 0.004
SENTENCE = "the old map was **not** of any use to us so we set off for the top of the big red hill on our own "
CODE = "    if row is not end and key not in old: new = add ( row , key )\n"
ROW = "| one two | the big red hill | `map` |\n"
HEAD = "| a | b | c |\n|---|---|---|\n"
ITEM = f"1. {SENTENCE}\n"
ANSWERS = {  # an opening, and what is repeated after it
    "mixed Markdown": (
        "",
        f"## the way up\n\n{SENTENCE * 4}\n\n{ITEM * 4}\n```py\n{CODE * 12}```\n\n{HEAD}{ROW * 4}\n",
    ),
    "one code block": ("```py\n", CODE),
    "one list": ("", ITEM),
    "one table": (HEAD, ROW),
    "one paragraph": ("", SENTENCE),
}

# The times between frames, from the prompt until ten frames after the last answer's end has been painted.
WATCH_FRAMES = """() => new Promise((resolve) => {
  const times = [];
  let framesLeft = 10;
  requestAnimationFrame(function frame(now) {
    times.push(now);
    if (document.querySelector("article") && !document.querySelector(".pane.busy")) framesLeft--;
    if (!framesLeft) return resolve(times.slice(1).map((time, index) => time - times[index]));
    requestAnimationFrame(frame);
  });
})"""


class PacedEngine(ScriptedEngine):
    """The prompt names the answer."""

    max_model_len = 32768

    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self._answers = {
            name: (tokenizer.encode(opening) + tokenizer.encode(body) * TOKENS)[:TOKENS]
            for name, (opening, body) in ANSWERS.items()
        }
        self._streams = {}  # request: its tokens, when it began, and how many it has had
        self._generated = 0
        threading.Thread(target=self._launch_for_ever, daemon=True).start()

    def submit(self, request):
        name = next(name for name in ANSWERS if name in self.tokenizer.decode(request.prompt))
        self._streams[request] = (self._answers[name], time.monotonic(), 0)

    def stats(self):
        return Stats(running=len(self._streams), generation_tokens=self._generated)

    def _launch_for_ever(self):
        while True:
            time.sleep(LAUNCH_SECONDS)
            for request, (tokens, began, sent) in list(self._streams.items()):
                due = min(int((time.monotonic() - began) * TOKENS_A_SECOND) + 1, TOKENS)
                self._streams[request] = (tokens, began, due)
                self._generated += due - sent
                if due == TOKENS:
                    del self._streams[request]
                request.listener(Update(tokens[sent:due], finish_reason="stop" if due == TOKENS else None))


def serve(connection):
    with tempfile.TemporaryDirectory() as empty:
        tokenizer = load_tokenizer(empty, made_up_size=20_000)
    with Served(PacedEngine(tokenizer)) as served:
        connection.send(served.url)
        connection.recv()


def measure(browser, url, answer):
    page = browser.new_page(viewport={"width": 1600, "height": 900})
    chat = Chat(page, url)
    chat.show(PANES)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    chat.send_to_all(answer)
    gaps = page.evaluate(WATCH_FRAMES)
    spent = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    slowest = min(int(rate.replace(",", "")) for rate in page.locator(".pane .rate").all_text_contents())
    seconds, percentiles = sum(gaps) / 1000, statistics.quantiles(gaps, n=100)
    print(
        f"{answer:15} {slowest:12} {len(gaps) / seconds:9.1f} {percentiles[98]:9.0f} {max(gaps):11.0f}"
        f" {1000 * spent['TaskDuration'] / len(gaps):17.1f}",
        flush=True,
    )
    page.close()


def main():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    url = ours.recv()
    print("answer          slowest pane  frames/s  99% (ms)  worst (ms)  CPU a frame (ms)")
    with chromium() as browser:
        for answer in ANSWERS:
            measure(browser, url, answer)
    ours.send("done")
    server.join()


if __name__ == "__main__":
    main()
