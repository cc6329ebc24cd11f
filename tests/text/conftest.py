import pytest

from ling.text.tokenizer import load_tokenizer


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    """Has Ling's tags as control tokens."""
    return load_tokenizer(tmp_path_factory.mktemp("empty"), made_up_size=2000)
