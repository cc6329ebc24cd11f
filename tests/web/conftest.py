import pytest

from ling.engine.request import Update
from ling.engine.stats import Stats
from ling.text.tokenizer import load_tokenizer
from tests.api.scripted import ScriptedEngine, Served
from tests.servers import wait_until
from tests.web.browser import CHROMIUM, PATIENCE_MS, Chat, chromium


class HandFedEngine(ScriptedEngine):
    def reset(self):
        super().reset()
        self.figures = Stats()

    def stats(self):
        return self.figures

    def wait_for(self, count):
        wait_until(lambda: len(self.requests) >= count, f"{count} requests have come", seconds=PATIENCE_MS / 1000)
        return self.requests[count - 1]

    def feed(self, request, text, **fields):
        request.listener(Update(self.tokenizer.encode(text), **fields))


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """A new profile. No script may fail in it, or break the content security policy."""
    context = browser.new_context(viewport={"width": 1400, "height": 800})
    faults = []
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield context
    context.close()
    assert faults == []


@pytest.fixture(scope="package")
def _engine(tmp_path_factory):
    return HandFedEngine(load_tokenizer(tmp_path_factory.mktemp("empty"), made_up_size=2000))


@pytest.fixture
def engine(_engine):
    _engine.reset()
    return _engine


@pytest.fixture(scope="package")
def served(_engine):
    with Served(_engine) as served:
        yield served


@pytest.fixture
def chat(context, served, engine):
    return Chat(context.new_page(), served.url)
