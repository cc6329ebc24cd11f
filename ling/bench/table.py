"""The lines of the benchmark, and how each is measured and shown."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

from ling.bench.limits import Limits
from ling.bench.load import SAMPLED, Figures, Load
from ling.bench.trace import Unmeasurable
from ling.client import Json

KINDS = ("decode", "long", "sampled", "schema", "prompt", "first", "cached", "restored", "pause", "mixed")
RATE, TIME = "tok/s", "ms"
_COLUMNS = "{:<42}{:>9} {:<6}{:>19}{:>10}{:>7}{:>9}"
HEADING = _COLUMNS.format("", "Median", "", "Range", "Limit", "Share", "Experts")
_SHORT_PROMPT, _NEW_TOKENS = 128, 32
_BESIDE = {  # figures that are shown under their line
    "first_token_ms": ("first token, prompt of {prompt_tokens:,}, once", TIME),
    "free": ("the same request without it", RATE),
    "computed_ms": ("computing the prefix instead", TIME),
    "prompt_tokens_per_second": ("prompts", RATE),
}


@dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...] = (1, 8, 16, 64)
    prompt: int = 800
    tokens: int = 448
    long_context: tuple[int, ...] = (16384,)
    prompts: tuple[int, ...] = (2048, 8192)  # the longest also serves the cached, restored and pause lines
    requests: int = 200
    rate: float = 20.0


@dataclass(frozen=True)
class Line:
    kind: str
    name: str
    unit: str
    run: Callable[[], Awaitable[Figures]]
    work: tuple[int, int, int] | None = None  # one pass, as `Limits.seconds` takes it


def list_lines(load: Load, sizes: Sizes) -> list[Line]:
    def decode(kind: str, detail: str, rows: int, prompt: int, **options: Json) -> Line:
        run = partial(load.decode, rows, prompt, sizes.tokens, **options)
        name = f"decode, {rows} row{'s' * (rows > 1)}{detail}"
        return Line(kind, name, RATE, run, (rows, 1, prompt + sizes.tokens // 2))

    longest, short, new = max(sizes.prompts), _SHORT_PROMPT, _NEW_TOKENS
    cached, mixed = partial(load.cached, longest, new), partial(load.mixed, sizes.requests, sizes.rate)
    return [
        *(decode("decode", "", rows, sizes.prompt) for rows in sizes.rows),
        *(
            Line("long", f"decode, 1 row, context {n:,}", RATE, load.long(n, sizes.tokens).__anext__, (1, 1, n))
            for n in sizes.long_context
        ),
        decode("sampled", ", sampled", 1, sizes.prompt, sampling=SAMPLED),
        Line("schema", "decode, 1 row, held to a JSON schema", RATE, partial(load.constrained, sizes.tokens)),
        *(Line("prompt", f"prompt of {n:,}", RATE, partial(load.prompt_rate, n), (1, n, n)) for n in sizes.prompts),
        Line("first", f"first token, prompt of {short}", TIME, partial(load.first_token, short), (1, short, short)),
        Line("cached", f"first token, {longest:,} cached + {new} new", TIME, cached, (1, new, longest + new)),
        Line("restored", f"first token, {longest:,} restored + {new} new", TIME, load.restored(longest, new).__anext__),
        Line("pause", f"longest pause during a prompt of {longest:,}", TIME, partial(load.pause, longest)),
        Line("mixed", f"mixed, {sizes.requests} requests at {sizes.rate:g} a second", RATE, mixed),
    ]


async def measure(line: Line, runs: int, limits: Limits | None) -> Json:
    result: Json = {"kind": line.kind, "name": line.name, "unit": line.unit}
    try:
        figures = [await line.run() for _ in range(1 if line.kind == "mixed" else runs)]
    except Unmeasurable as reason:
        return result | {"skipped": str(reason)}
    for name in dict.fromkeys(name for run in figures for name in run):
        result[name] = median(run[name] for run in figures if name in run)
    if limits and line.work:
        seconds = limits.seconds(*line.work)
        result["limit"] = 1000 * seconds if line.unit == TIME else line.work[0] * line.work[1] / seconds
    return result | {"runs": [run["value"] for run in figures]}


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{int(value < 100)}f}"


def describe(result: Json) -> str:
    if "skipped" in result:
        return f"{result['name']:<42}skipped: {result['skipped']}"
    value, runs, limit = result["value"], result["runs"], result.get("limit")
    spread = f"{_figure(min(runs))} - {_figure(max(runs))}" if len(runs) > 1 else ""
    share = f"{value / limit if result['unit'] == RATE else limit / value:.0%}" if limit else ""
    cells = (_figure(value), result["unit"], spread, _figure(limit), share, _figure(result.get("experts")))
    lines = [_COLUMNS.format(result["name"], *cells)]
    if result["kind"] == "cached":
        lines.append(f"  the server reported {result['cached_tokens']:,.0f} cached tokens")
    for name, (label, unit) in _BESIDE.items():
        if name in result:
            lines.append(f"  {label.format(**result):<40}{_figure(result[name]):>9} {unit}")
    if result["kind"] == "mixed":
        for name in ("first_token", "between_tokens"):
            middle, tail = result[f"{name}_median_ms"], result[f"{name}_p99_ms"]
            lines.append(f"  {name.replace('_', ' '):<40}{middle:>9,.2f} ms     99th percentile {tail:,.2f} ms")
    return "\n".join(line.rstrip() for line in lines)
