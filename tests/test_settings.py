import argparse
from dataclasses import fields

import pytest

from ling.engine.placement import Placement, find_placement
from ling.server.process import listen
from ling.settings import Settings, SettingsError, flag_name, get_args, parse_size
from tests.servers import ROOT


@pytest.mark.parametrize(
    ("text", "size"), [("16GiB", 16 << 30), ("16g", 16 << 30), (" 1.5 GB ", 1_500_000_000), ("512Mi", 512 << 20)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["16", "0GiB", "-1G", "1,5GB", "90%", ""])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 16GiB"):
        parse_size(text)


def test_a_flag_beats_its_variable_which_beats_the_default(monkeypatch):
    variables = {
        "PORT": "1",
        "MODEL_DIR": "m",
        "RANDOM_WEIGHTS": "True",
        "CORS_ORIGIN": "http://a/, http://b",
        "TP": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"LING_{name}", value)
    expected = Settings(model="m", port=2, quantize="int4", random_weights=True, cors_origin=("http://a", "http://b"))
    assert get_args(["--port", "2", "--quantize", "INT4"]) == expected


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--port", "70000"], ["--tp", "0"], ["--queue-timeout", "nan"]])
def test_a_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        get_args(flags)
    assert f"argument {flags[0]}: " in capsys.readouterr().err


def test_keys_are_not_printed():
    assert "hidden" not in repr(Settings(api_key="hidden", admin_key="hidden"))


def test_listening_beyond_loopback_needs_a_key():
    with pytest.raises(SettingsError, match="--api-key"):
        listen(Settings(host="0.0.0.0", port=0))
    listen(Settings(host="localhost", port=0)).close()


def test_torchrun_beats_slurm_and_a_batch_script_is_no_step(monkeypatch):
    def place(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_placement()

    monkeypatch.setattr("os.environ", {})
    assert place(SLURM_PROCID=3, SLURM_LOCALID=1, SLURM_JOB_ID=7, SLURM_NTASKS=4) == Placement()
    step = place(SLURM_STEP_NUM_TASKS=4, SLURM_STEP_NUM_NODES=2, SLURM_STEP_ID=0, MASTER_ADDR="first")
    assert step == Placement("srun", 3, 4, 1, 2, "first", 20259)
    assert place(RANK=5, WORLD_SIZE=8, LOCAL_RANK=0) == Placement("variables", 5, 8, 0, 1, "first", 29500)
    assert place(TORCHELASTIC_RUN_ID="x", LOCAL_WORLD_SIZE=4) == Placement("torchrun", 5, 8, 0, 4, "first", 29500)


def test_the_manual_lists_every_flag():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [item.name for item in fields(Settings) if f"`{flag_name(item.name)}`" not in manual] == []
