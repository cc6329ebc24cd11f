"""Chromium from PATH, and the page as a user works it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MS = 60_000  # only a failing test waits this long


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # ling.test stands for another machine: a page from it is not a secure context.
        flags = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP ling.test 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


class Chat:
    def __init__(self, page, url):
        self.page = page
        page.set_default_timeout(PATIENCE_MS)
        page.goto(url)
        self.panes = page.locator(".pane:visible")
        self.box = page.get_by_label("Message to all chats")
        expect(self.panes.first).to_be_visible()

    def pane(self, number=1):
        return self.page.get_by_role("region", name=f"Chat {number}")

    def show(self, count):
        self.page.locator("#count").select_option(str(count))

    def press(self, button, number=1):
        self.pane(number).get_by_role("button", name=button, exact=True).click()

    def send_to_all(self, prompt):
        self.box.fill(prompt)
        self.box.press("Enter")

    def send(self, prompt, number=1):
        box = self.pane(number).get_by_role("textbox")
        box.fill(prompt)
        box.press("Enter")

    def ask(self, prompt, number=1):
        """The new turn, once it has ended."""
        turns = self.pane(number).locator("article")
        turn = turns.nth(turns.count())
        self.send(prompt, number)
        expect(turn.and_(self.page.locator(":not([data-state=streaming])"))).to_be_attached()
        return turn

    def set(self, **fields):
        self.page.get_by_role("button", name="Settings").click()
        for name, value in fields.items():
            field = self.page.locator(f"dialog [name={name}]")
            field.select_option(value) if name == "theme" else field.fill(str(value))
        self.page.get_by_role("button", name="Save").click()
