import pytest

from ling.text.tokenizer import load_tokenizer
from tests.api.scripted import ScriptedEngine, Served


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return load_tokenizer(tmp_path_factory.mktemp("empty"), made_up_size=2000)


@pytest.fixture(scope="package")
def _served(tokenizer):
    with Served(ScriptedEngine(tokenizer)) as served:
        yield served


@pytest.fixture
def served(_served):
    _served.engine.reset()
    return _served


@pytest.fixture
def engine(served):
    return served.engine
