import pytest
from hypothesis import HealthCheck, settings

from tests.fixtures import make_tiny
from tests.servers import Server

settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random checkpoint in Ling's layout."""
    folder = tmp_path_factory.mktemp("tiny")
    make_tiny.write(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """One rank serving that checkpoint in float32 as "tiny", with no API key; its admin key is "admin"."""
    flags = ("--served-model-name", "tiny", "--device", "cpu", "--dtype", "float32", "--admin-key", "admin")
    with Server("--model", tiny_model, *flags) as server:
        yield server
