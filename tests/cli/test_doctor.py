import json
import shutil
import socket

import pytest
import torch

from ling.cli.main import main


@pytest.fixture
def doctor(capsys):
    def examine(*flags):
        status = main(["doctor", "--json", "--port", "0", *map(str, flags)])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        return {check["check"]: f"{check['status']}: {check['detail']} {check['remedy']}" for check in report["checks"]}

    return examine


def failures(checks):
    return {name for name, text in checks.items() if text.startswith("fail")}


def test_a_sound_machine(doctor, tiny_model):
    checks = doctor("--model", tiny_model)
    assert not failures(checks)
    assert checks["checkpoint"].startswith("ok")
    assert checks["kernels"].startswith("ok" if torch.cuda.is_available() else "skip")


def test_a_truncated_shard_and_a_taken_port(doctor, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        checks = doctor("--model", folder, "--device", "cpu", "--port", taken.getsockname()[1])
    assert failures(checks) == {"checkpoint", "port"}
    assert shard.name in checks["checkpoint"] and "--port" in checks["port"]


def test_a_missing_folder_fails_once(doctor, tmp_path):
    assert failures(doctor("--model", tmp_path / "nothing", "--device", "cpu")) == {"model"}


def test_a_model_too_large(doctor):
    checks = doctor("--model", "tests/fixtures/shapes/ling-1t", "--random-weights", "--device", "cpu")
    assert failures(checks) == {"memory"} and "ling plan" in checks["memory"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_driver_that_torch_cannot_use(doctor, tiny_model, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    checks = doctor("--model", tiny_model)
    assert "580.65" in checks["driver"]
    assert failures(checks) == {"torch"} and "CUDA" in checks["torch"]
