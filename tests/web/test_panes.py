"""Conversations, buttons, settings and figures, over an engine that says what the test tells it to."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from ling.engine.errors import QueueFull, Unavailable
from ling.engine.request import Update
from tests.api.scripted import Served
from tests.servers import wait_until
from tests.web.browser import Chat


def test_eight_panes_stream_at_once_and_the_header_stays_live(chat, engine):
    """That is nine connections, where a browser allows six to a host."""
    engine.reply = None
    chat.show(8)
    for number in range(1, 9):
        chat.send(f"Question {number}", number)
        engine.feed(engine.wait_for(number), f"Answer {number}", cached_tokens=number)
    expect(chat.page.locator(".busy .answer")).to_have_text([f"Answer {number}" for number in range(1, 9)])
    expect(chat.page.locator(".cached")).to_have_text([re.compile(rf"^{number} / \d+$") for number in range(1, 9)])

    engine.figures = replace(engine.figures, running=8, waiting=3, blocks_total=200, blocks_used=50)
    expect(chat.page.locator("#running, #waiting, #cache")).to_have_text(["8", "3", "25%"])

    chat.send_to_all("Again")
    engine.wait_for(16)
    histories = {engine.tokenizer.decode(request.prompt) for request in engine.requests[8:]}
    said = [re.findall(r"Question \d|Answer \d|Again", history) for history in sorted(histories)]
    assert said == [[f"Question {number}", f"Answer {number}", "Again"] for number in range(1, 9)]

    chat.page.get_by_role("button", name="Stop all").click()
    wait_until(lambda: set(engine.cancelled) == set(engine.requests), "every request is cancelled")


def test_stop_regenerate_clear_and_undo(chat, engine):
    chat.ask("First")
    engine.reply = None
    chat.send("Second")
    engine.feed(request := engine.wait_for(2), "Half")
    answers = chat.pane().locator(".answer")
    expect(answers).to_have_text(["Hello.", "Half"])
    chat.press("Stop")
    expect(chat.pane().locator(".note").last).to_have_text("Stopped.")
    wait_until(lambda: request in engine.cancelled, "the request is cancelled")

    engine.reply = "Whole"
    chat.press("Regenerate")
    expect(answers).to_have_text(["Hello.", "Whole"])
    assert engine.requests[2].prompt == request.prompt

    chat.press("Clear")
    expect(answers).to_have_count(0)
    chat.press("Undo clear")
    expect(answers).to_have_text(["Hello.", "Whole"])
    chat.page.get_by_role("button", name="Clear all").click()
    expect(answers).to_have_count(0)
    chat.ask("Third")
    assert "First" not in engine.last_prompt


def test_rates_count_tokens_and_not_chunks(context, served, engine):
    page = context.new_page()
    page.add_init_script("window.ms = 0; performance.now = () => ms")
    chat = Chat(page, served.url)
    expect(page.locator("#rate")).to_have_text("0")
    engine.reply = None
    chat.send("Hi")
    request = engine.wait_for(1)
    page.evaluate("ms = 250")
    engine.feed(request, "A")
    expect(chat.pane().locator(".first-token")).to_have_text("250 ms")
    page.evaluate("ms = 750")
    engine.feed(request, "B" * 1000, finish_reason="stop")
    expect(chat.pane().locator(".rate")).to_have_text("2,000")

    engine.figures = replace(engine.figures, generation_tokens=12_000)
    expect(page.locator("#rate")).to_have_text("16,000")
    expect(page.locator("#chart polyline")).to_have_attribute("points", re.compile(r",1 .*1,0$"))


def test_conversations_and_settings_survive_a_reload(chat, engine, context, served):
    chat.show(3)
    chat.set(system="Be brief.", temperature=0, length=50, theme="dark")
    chat.ask("Finished", 3)
    engine.reply = None
    chat.send("Cut short")
    engine.feed(engine.wait_for(2), "So **far**")
    other_tab = Chat(context.new_page(), served.url)
    expect(other_tab.page.locator(".answer")).to_have_text(["So far", "Hello."])

    chat.page.reload()
    expect(chat.panes).to_have_count(3)
    expect(chat.page.locator(".answer")).to_have_text(["So far", "Hello."])
    expect(chat.pane().locator(".note")).to_contain_text("Unfinished")
    expect(chat.page.locator("html")).to_have_css("color-scheme", "dark")

    engine.reply = "Done."
    chat.ask("More", 3)
    assert re.search("Be brief.*Finished.*Hello.*More", engine.last_prompt)
    assert (engine.requests[-1].params.temperature, engine.requests[-1].params.max_tokens) == (0, 50)
    expect(other_tab.pane(3).locator(".answer")).to_have_text(["Hello.", "Done."])


def test_failures_are_explained_and_lose_nothing(chat, engine):
    engine.refusal = QueueFull("The queue is full.")
    expect(chat.ask("One").locator(".note")).to_have_text("The queue is full.")

    engine.refusal = engine.reply = None
    chat.press("Regenerate")
    engine.feed(request := engine.wait_for(1), "Begun")
    expect(chat.pane().locator(".answer")).to_have_text("Begun")
    request.listener(Update([], error=Unavailable("A rank has died.")))
    expect(chat.pane().locator(".prompt, .answer, .note")).to_have_text(["One", "Begun", "A rank has died."])

    chat.page.context.set_offline(True)
    expect(chat.ask("Two").locator(".note")).to_have_text("The server cannot be reached.")
    expect(chat.page.locator("#model")).to_have_text("The server cannot be reached")
    chat.page.context.set_offline(False)
    expect(chat.page.locator("#model")).to_have_text("scripted")

    chat.page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    expect(chat.ask("Three").locator(".note")).to_have_text("The server answered 502.")
    chat.page.route("**/completions", lambda route: route.fulfill(body=": waiting\n\n"), times=1)
    expect(chat.ask("Four").locator(".note")).to_have_text("The connection broke before the answer was finished.")


def test_a_server_on_another_machine_asks_for_its_key_and_code_can_be_copied(context, engine):
    with Served(engine, api_key="secret") as served:
        chat = Chat(context.new_page(), served.url.replace("127.0.0.1", "ling.test"))
        key = chat.page.get_by_label("API key")
        expect(key).to_be_focused()
        key.fill("wrong")
        key.press("Enter")
        chat.ask("Hi")
        expect(chat.page.get_by_text("The server refused this API key.")).to_be_visible()
        key.fill(" secret ")
        key.press("Enter")

        chat.page.reload()
        engine.reply = "```\nls -l\n```"
        chat.press("Regenerate")
        expect(chat.page.locator("[data-state=stop] code")).to_have_text("ls -l")
        assert chat.page.evaluate("[isSecureContext, JSON.stringify(localStorage).includes('secret')]") == [False] * 2
        chat.press("Copy code")
        chat.box.press("Control+V")
        expect(chat.box).to_have_value("ls -l")
        chat.page.close()


def test_everything_works_by_keyboard(chat, engine):
    keyboard = chat.page.keyboard
    engine.reply = None
    expect(chat.box).to_be_focused()
    keyboard.press("Enter")  # an empty box sends nothing
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    keyboard.type("b")
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(chat.box).to_have_value("a\nb")
    keyboard.press("Enter")
    engine.wait_for(2)
    assert "a\nb" in engine.last_prompt

    keyboard.press("Control+Shift+Digit2")
    keyboard.press("Escape")
    expect(chat.page.locator(".note")).to_have_text(["", "Stopped."])
    engine.reply = "Again."
    for _ in ("conversation", "clear", "regenerate"):
        keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    expect(chat.page.get_by_role("status")).to_have_text("Chat 2: answered.")
    expect(chat.pane(2).get_by_role("button", name="Regenerate")).to_be_focused()

    keyboard.press("Control+Shift+Digit9")
    keyboard.press("Escape")
    expect(chat.page.locator(".note")).to_have_text(["Stopped.", ""])


def test_a_pane_follows_its_answer_until_the_reader_scrolls_up(chat, engine):
    engine.reply = None
    chat.send("Hi")
    request, pane = engine.wait_for(1), chat.pane()
    engine.feed(request, "line\n\n" * 100 + "first end\n\n")
    expect(pane.get_by_text("first end")).to_be_in_viewport()

    pane.get_by_role("group", name="Conversation").press("Home")
    expect(pane.locator(".prompt")).to_be_in_viewport()
    engine.feed(request, "line\n\n" * 100 + "second end\n\n")
    expect(pane.get_by_text("second end")).to_be_attached()
    expect(pane.locator(".prompt")).to_be_in_viewport()

    chat.press("↓ Latest")
    engine.feed(request, "line\n\n" * 100 + "third end")
    expect(pane.get_by_text("third end")).to_be_in_viewport()


@pytest.mark.parametrize("panes", [1, 8])
def test_a_phone_shows_a_whole_pane_and_every_control(chat, engine, panes):
    chat.page.set_viewport_size({"width": 360, "height": 640})
    chat.show(panes)
    engine.reply = f"{'w' * 100}\n```\n{'x' * 100}\n```"
    chat.send_to_all("y" * 100)
    expect(chat.page.locator("[data-state=stop]")).to_have_count(panes)
    for whole in (chat.pane(), chat.box, chat.page.locator("#top"), chat.page.locator("#cache")):
        expect(whole).to_be_in_viewport(ratio=0.99)
    too_wide = "(all) => all.filter((element) => element.scrollWidth > element.clientWidth).length"
    assert chat.page.locator("html, #top, footer, .scroller").evaluate_all(too_wide) == 0
    chat.page.keyboard.press(f"Control+Shift+Digit{panes}")
    expect(chat.pane(panes)).to_be_in_viewport(ratio=0.99)
