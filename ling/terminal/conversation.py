"""The terminal chat's loop and its slash commands."""

import argparse
import asyncio
import os
import re
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from ling.client import CHAT, COMPLETIONS, Client, Json, ServerError
from ling.settings import number
from ling.terminal.answer import Answer, printable
from ling.terminal.connection import with_system
from ling.terminal.markdown import MarkdownStream, split_open_block

HELP = """\
/clear          forget the conversation
/more           go on with an answer that was cut short
/temp [T]       show or set the temperature, 0 to 2, or "default"
/tokens [N]     show or set the most tokens in an answer, or "default"
/system [TEXT]  show or set the system prompt, or "default" for none
/help           show this
/exit           leave, as does Ctrl-D
Alt-Enter starts a new line, Up recalls a message, and Ctrl-C stops an answer."""
_SETTINGS = {
    "temp": ("temperature", number(float, 0, 2)),
    "tokens": ("max_tokens", number(int, 1)),
    "system": ("system", str),
}
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)  # so `/etc/hosts ...` is a message


@contextmanager
def _no_echo() -> Iterator[None]:
    """Keys pressed during an answer, Ctrl-C too, would otherwise move the cursor that its redrawing counts on."""
    if not os.isatty(0):
        yield
        return
    before, quiet = termios.tcgetattr(0), termios.tcgetattr(0)
    quiet[tty.LFLAG] = quiet[tty.LFLAG] & ~termios.ECHO | termios.NOFLSH
    termios.tcsetattr(0, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)


class Conversation:
    def __init__(self, client: Client, model: Json, settings: Json) -> None:
        self._client, self._model = client, model
        self._settings = settings  # request fields, and "system"
        self._messages: list[Json] = []
        self._unfinished: list[int] = []  # the tokens up to where the last answer was cut short
        self._console = Console(markup=False, highlight=False, emoji=False)

    async def run(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(">>> ", key_bindings=keys, prompt_continuation="... ")
        self._note(f"Chatting with {self._model['id']}. /help lists the commands.")
        with suppress(EOFError):
            while True:
                try:
                    text = (await session.prompt_async()).rstrip()
                except KeyboardInterrupt:
                    self._note("Ctrl-D or /exit leaves.")
                    continue
                if command := _COMMAND.fullmatch(text.lstrip()):
                    await self._command(command[1].lower(), command[2])
                elif text:
                    await self._ask(text)

    def _note(self, text: str, style: str = "dim") -> None:
        self._console.print(printable(text), style=style, soft_wrap=True)

    async def _command(self, name: str, value: str | None) -> None:
        if name in _SETTINGS:
            self._set(*_SETTINGS[name], value)
        elif name not in ("exit", "quit", "help", "?", "clear", "more"):
            self._note(f"There is no command /{name}; /help lists them.", "red")
        elif value:
            self._note(f"/{name} takes nothing after it.", "red")
        elif name in ("exit", "quit"):
            raise EOFError
        elif name == "clear":
            self._messages, self._unfinished = [], []
            self._note("The conversation is cleared.")
        elif name == "more":
            await self._more()
        else:
            self._note(HELP, "none")

    def _set(self, field: str, parse: Callable[[str], object], value: str | None) -> None:
        try:
            if value == "default":
                self._settings.pop(field, None)
            elif value:
                self._settings[field] = parse(value)
            self._note(f"{field}: {self._settings.get(field, 'default')}")
        except argparse.ArgumentTypeError as error:
            self._note(str(error), "red")

    async def _ask(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": text}]
        answer = await self._answer(CHAT, {"messages": with_system(self._settings.get("system"), messages)})
        if answer.text or answer.finish_reason:  # otherwise the message is as if never sent
            self._messages = [*messages, {"role": "assistant", "content": answer.text}]
            self._keep_place(answer)

    async def _more(self) -> None:
        if not self._unfinished:
            return self._note("There is no unfinished answer to go on with.")
        room = max(1, self._model.get("max_model_len", 0) - len(self._unfinished))
        most = min(room, self._settings.get("max_tokens", room))
        _, lead = split_open_block(self._messages[-1]["content"])  # drawn again, so that code goes on as code
        answer = await self._answer(COMPLETIONS, {"prompt": self._unfinished, "max_tokens": most}, lead)
        if answer.tokens:
            self._messages[-1]["content"] += answer.text
            self._keep_place(answer)

    def _keep_place(self, answer: Answer) -> None:
        self._unfinished = answer.token_ids if answer.finish_reason in (None, "length") else []
        notice = " Cut short; /more goes on." if self._unfinished else ""
        if self._unfinished and len(self._unfinished) == self._model.get("max_model_len"):
            notice = " The context is full; /clear starts again."
        self._note(f"{answer.summary()}.{notice}")

    async def _answer(self, path: str, fields: Json, lead: str = "") -> Answer:
        body = {"model": self._model["id"], "return_token_ids": True, **self._settings, **fields}
        body.pop("system", None)
        answer, loop = Answer(), asyncio.get_running_loop()
        thoughts, reply = MarkdownStream(self._console, "dim"), MarkdownStream(self._console)

        if lead:
            reply.add(lead)

        def show(piece: str) -> None:
            thoughts.close()
            reply.add(piece)

        reading = asyncio.create_task(answer.read(self._client, path, body, show, thoughts.add))
        loop.add_signal_handler(signal.SIGINT, reading.cancel)
        try:
            with _no_echo(), closing(reply), closing(thoughts), suppress(asyncio.CancelledError):
                await reading
        except ServerError as error:
            full = error.error.get("code") == "context_length_exceeded"
            self._note(f"{error}{' /clear starts again.' * full}", "red")
        finally:
            loop.remove_signal_handler(signal.SIGINT)
        return answer
