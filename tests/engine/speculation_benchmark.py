"""Measures how many drafts a real model accepts, and derives the speed-up on an H100 from the cost of its steps.

    python -m tests.engine.speculation_benchmark [--model ID] [--texts FILE]

The model answers each task once, greedily. Drafts never change an answer, so the real scheduler can then be run over
the recorded text, against a clock that charges each launch what it would cost. FILE keeps the texts for the next run.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from ling.api.planner import Planner
from ling.api.schemas import PromptRequest, parse
from ling.batch import BLOCK_TOKENS, PAD, Outcome
from ling.cache import KVCacheManager
from ling.engine.master import Master
from ling.engine.request import Request, SamplingParams
from ling.engine.scheduler import Scheduler
from ling.engine.sequence import Limits, Sequence
from ling.engine.speculation import UNQUEUED_SECONDS
from ling.llm import LLM
from ling.mesh import Mesh
from ling.settings import CPU_MODEL, Settings

# Milliseconds for a megakernel step of 1, 2, 4, 8 and 16 tokens, at Ling-mini-2.0's shape.
H100_STEPS = {"int4": (0.446, 0.613, 0.818, 1.187, 1.89), "bf16": (0.847, 1.195, 1.771, 2.876, 4.775)}
LAUNCH_SECONDS = 0.0045

CODE = """def read_orders(path):
    orders = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            orders.append({"name": name, "quantity": int(quantity), "price": float(price)})
    return orders


def total_by_customer(orders):
    totals = {}
    for order in orders:
        amount = order["quantity"] * order["price"]
        totals[order["name"]] = totals.get(order["name"], 0.0) + amount
    return totals


def print_report(totals, limit=10):
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for position, (name, amount) in enumerate(ranked[:limit], start=1):
        print(f"{position:>3}. {name:<20} {amount:>10.2f}")
    if len(ranked) > limit:
        print(f"and {len(ranked) - limit} more")
"""
DOCUMENT = """Library rules

1. Members may borrow up to twelve books at a time, for three weeks each. A loan can be renewed twice, unless another
member has reserved the book.
2. The reading room opens at nine in the morning and closes at eight in the evening. On Sundays it closes at four.
3. A book that is returned late costs twenty cents a day, up to the price of a new copy. Members who owe more than ten
dollars cannot borrow until they have paid.
4. Food is not allowed anywhere in the building. Drinks are allowed if they have a lid, except in the map room.
5. A lost or damaged book must be reported at the front desk within a week. The member pays for a replacement, and a
handling fee of five dollars.
6. Computers can be booked for one hour a day. Printing costs ten cents a page."""
SCRIPT = """class Cart {
  constructor(taxRate) {
    this.taxRate = taxRate;
    this.items = new Map();
  }

  add(product, count = 1) {
    const line = this.items.get(product.id) ?? { product, count: 0 };
    line.count += count;
    this.items.set(product.id, line);
  }

  total() {
    let sum = 0;
    for (const { product, count } of this.items.values()) {
      sum += product.price * count;
    }
    return Math.round(sum * (1 + this.taxRate) * 100) / 100;
  }
}
"""
TASKS = {
    "editing: rename": f"Rename `orders` to `sales` in this code. Give the whole file.\n\n```python\n{CODE}```",
    "editing: type hints": f"Add type hints to this code. Give the whole file.\n\n```python\n{CODE}```",
    "editing: new method": f"Add a method `remove(id)` to this class. Give the whole class.\n\n```js\n{SCRIPT}```",
    "editing: new check": f"Make `add` throw if count is below 1. Give the whole class.\n\n```js\n{SCRIPT}```",
    "quoting": f"{DOCUMENT}\n\nQuote, word for word, every rule that mentions money.",
    "summarising": f"{DOCUMENT}\n\nWrite a friendly welcome letter that tells a new member the main points.",
    "writing: story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "writing: explanation": "Explain why the sky is blue and why sunsets are red.",
}


class Replay:
    """A runner that answers with a recorded text. `clock` is when its device has done all that was launched."""

    prompt_tokens = prompt_tokens_beside_streams = 2**20
    launches_ahead, verified_tokens = 1, 16

    def __init__(self, text, milliseconds):
        self._text, self._milliseconds, self._in_flight, self.clock = text, milliseconds, 0, 0.0

    def rows_per_launch(self, streams):
        return streams

    def steps_per_launch(self, rows, context):
        return round(LAUNCH_SECONDS / self.step_seconds(rows, context))

    def step_seconds(self, tokens, context):
        return self._milliseconds[(tokens - 1).bit_length()] / 1000

    def launch(self, batch):
        first, budget = batch.positions[0] + (1 if batch.decoding else batch.lengths[0]), int(batch.budgets[0])
        tokens = self._text[first : first + budget]
        if batch.verifying:
            tokens = tokens[: 1 + np.argmin(np.append(batch.tokens[0, 1:], PAD) == tokens)]
        if batch.decoding:
            self.clock += self.step_seconds(budget, 0) if batch.verifying else budget * self.step_seconds(1, 0)
            self.clock += 0 if self._in_flight else UNQUEUED_SECONDS
        self._in_flight += 1

        def collect():
            self._in_flight -= 1
            return Outcome(np.array([tokens]), np.array([len(tokens)]), None)

        return collect


def replay(prompt, answer, milliseconds, speculate):
    """The seconds that decoding takes, and the scheduler's totals."""
    runner, limits = Replay(prompt + answer, milliseconds), Limits(2**31, len(prompt + answer))
    cache = KVCacheManager(limits.context // BLOCK_TOKENS + 2, BLOCK_TOKENS)
    scheduler = Scheduler(runner, cache, limits, 1, speculate=speculate)
    master = Master(Settings(), Mesh(), runner, scheduler, lambda updates: None)
    scheduler.add(sequence := Sequence(Request(prompt, SamplingParams(), None), limits))
    while master.has_work():
        master.step()
    assert sequence.tokens.tolist() == prompt + answer
    return runner.clock, scheduler.totals


def write_texts(model, names, tokens):
    with LLM(model) as llm:
        chats = ([{"role": "user", "content": TASKS[name]}] for name in names)
        prompts = [Planner(llm.engine).prompt(parse(PromptRequest, {"messages": chat}), 2**20) for chat in chats]
        answers = llm.generate(prompts, SamplingParams(max_tokens=tokens, temperature=0))
    return {name: [prompt, answer.token_ids] for name, prompt, answer in zip(names, prompts, answers, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--tokens", type=int, default=320)
    parser.add_argument("--texts", type=Path)
    args = parser.parse_args()
    texts = json.loads(args.texts.read_text()) if args.texts and args.texts.exists() else {}
    if missing := [name for name in TASKS if name not in texts]:
        texts |= write_texts(args.model, missing, args.tokens)
    if args.texts:
        args.texts.write_text(json.dumps(texts))
    print(f"{'':22}{'':6}{'Tokens':>8}{'Drafted':>9}{'Accepted':>10}{'Speed-up':>10}")
    editing = {precision: np.zeros(2) for precision in H100_STEPS}
    for name in TASKS:
        prompt, answer = texts[name]
        for precision, milliseconds in H100_STEPS.items():
            plain, _ = replay(prompt, answer, milliseconds, False)
            drafting, totals = replay(prompt, answer, milliseconds, True)
            counts = f"{len(answer):8}{totals.draft_tokens:9}{totals.accepted_tokens:10}"
            print(f"{name:22}{precision:6}{counts}{plain / drafting:10.2f}")
            editing[precision] += (plain, drafting) if name.startswith("editing") else 0
    for precision, (plain, drafting) in editing.items():
        print(f"{'all editing':22}{precision:33}{plain / drafting:10.2f}")


if __name__ == "__main__":
    main()
