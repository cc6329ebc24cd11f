"""Markdown that is drawn as it arrives."""

from time import monotonic

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from ling.terminal.answer import printable

_FRAME_SECONDS = 0.05
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])  # rich would drop `<T>` as HTML


def split_open_block(text: str) -> tuple[str, str]:
    """The blocks that more text cannot change, and the rest."""
    lines = text.split("\n")
    whole_lines = _PARSER.parse("\n".join(lines[:-1]))  # half a line may still become another kind of block
    start = max((token.map[0] for token in whole_lines if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:start]), "\n".join(lines[start:])


class MarkdownStream:
    """Finished blocks are printed once. Only the open one is redrawn, and of that only what fits the screen."""

    def __init__(self, console: Console, style: str = "none") -> None:
        self._console, self._style = console, style
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._open = ""
        self._next_frame = 0.0

    def add(self, text: str) -> None:
        self._open += printable(text)
        if (began := monotonic()) < self._next_frame:
            return
        finished, self._open = split_open_block(self._open)
        self._print(finished)
        self._live.start()
        self._live.update(SegmentLines(self._render(self._open)[2 - self._console.height :], True), refresh=True)
        self._next_frame = monotonic() + max(_FRAME_SECONDS, 4 * (monotonic() - began))

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._print(self._open)
        self._open = ""

    def _render(self, text: str) -> list:
        markdown = Markdown("", hyperlinks=False, style=self._style)
        markdown.parsed = _PARSER.parse(text)
        lines = self._console.render_lines(markdown, pad=False)
        return lines[1:] if lines and not any(segment.text for segment in lines[0]) else lines

    def _print(self, text: str) -> None:
        if text.strip():
            self._console.print(SegmentLines([*self._render(text), []], new_lines=True), end="")
