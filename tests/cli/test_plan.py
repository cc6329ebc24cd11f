import json
import shlex

import pytest
import torch

from ling.cli.main import main
from ling.engine.loading import Model
from ling.mesh import Mesh
from ling.settings import get_args
from tests.model.support import SHAPES


def plan(capsys, model, flags):
    status = main(["plan", "--model", str(SHAPES / model), *flags.split(), "--json"])
    out, err = capsys.readouterr()
    return status, json.loads(out or "null"), err


def settings_of(option):
    words = shlex.split(option["command"])
    return get_args(words[words.index("serve") + 1 :])


@pytest.mark.parametrize(
    ("model", "flags", "precision", "tp"),
    [
        ("ling-mini", "--gpu h100", "bfloat16", 1),
        ("ling-mini", "--gpu RTX-4090", "int8", 1),
        ("ling-mini", "--gpu-memory 16GiB", "int4", 1),
        ("ling-mini", "--gpu h100 --memory-limit 16GB --max-batch-size 8", "int4", 1),
        ("ling-mini", "--gpu 3090 --gpus 2", "bfloat16", 2),
        ("ling-flash", "--gpu h100", "int4", 1),
        ("ling-flash", "--gpu h100 --gpus 8", "bfloat16", 4),
        ("ling-flash", "--gpu h100 --gpus 8 --quantize int8", "int8", 2),
        ("ling-1t", "--gpu h200 --gpus 8", "int4", 8),
        ("ling-1t", "--gpu h200 --gpus 32 --quantize int8", "int8", 16),
        ("smollm2", "--gpu h100 --tp 3", "bfloat16", 3),
    ],
)
def test_recommends_the_most_exact_precision_on_the_fewest_gpus(capsys, model, flags, precision, tp):
    status, report, _ = plan(capsys, model, flags)
    best = report["recommended"]
    assert (status, best["precision"], best["tp"]) == (0, precision, tp)
    assert 0.99 * best["limit_bytes"] < best["total_bytes"] <= best["limit_bytes"]
    settings = settings_of(best)
    assert (settings.quantize or "bfloat16", settings.tp or 1) == (precision, tp)
    assert best["command"].startswith("srun --nodes=2") == (tp == 16)


def test_speed_limit_is_bandwidth_over_bytes(capsys):
    _, report, _ = plan(capsys, "ling-mini", "--gpu h100 --bandwidth 3210")
    assert report["recommended"]["speed_limit"] == pytest.approx(1420, rel=0.005)


@pytest.mark.skipif(torch.cuda.is_available(), reason="plans for the GPU where there is one")
def test_the_cache_is_the_one_that_the_server_makes(capsys, tiny_model):
    best = plan(capsys, tiny_model, "--memory-limit 600MiB --max-batch-size 5")[1]["recommended"]
    loaded = Model(settings_of(best), Mesh()).load()
    assert (best["cache_tokens"], best["context"]) == (loaded.cache.total * 16, loaded.context)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("ling-1t", "--gpu h100 --gpus 4", "It would on 16 of these GPUs"),
        ("ling-mini", "--gpu-memory 13GiB", "in int4 with --memory-limit 12288MiB"),
        ("ling-mini", "--gpu h100 --gpus 4 --tp 3", "These work: --tp 1 --ep 1"),
        ("ling-mini", "--gpu h100 --gpus 2 --tp 4", "needs 4 GPUs"),
        ("ling-mini", "--gpu h100 --max-model-len 50000", "this model's is 32768"),
    ],
)
def test_what_cannot_work_comes_with_a_remedy(capsys, model, flags, message):
    status, _, error = plan(capsys, model, flags)
    assert status == 1 and message in error


def test_plain_report(capsys):
    assert main(["plan", "--model", str(SHAPES / "ling-flash"), "--gpu", "h100"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "no room" in line] == ["bfloat16", "int8"]
    assert lines[-1].endswith("--quantize int4")


def test_a_gpu_holds_some_experts_and_ram_holds_all(capsys):
    _, report, _ = plan(capsys, "ling-mini", "--gpu-memory 24GB")
    [option] = report["tiered"]
    tiers, expert = option["tiers"], 3 * 2048 * 512 * 2
    assert (option["precision"], option["context"], report["recommended"]["tiers"]) == ("bfloat16", 32768, None)
    assert (tiers["ram_bytes"], tiers["disk_bytes"]) == (19 * 256 * expert, 0)
    assert tiers["gpu_bytes"] == settings_of(option).expert_memory // expert * expert
    flags = option["command"].split(maxsplit=4)[-1]
    assert plan(capsys, "ling-mini", f"--gpu-memory 24GB {flags}")[1]["recommended"] == option


@pytest.mark.skipif(torch.cuda.is_available(), reason="plans for the GPU where there is one")
def test_a_cpu_leaves_experts_on_disk(capsys):
    status, report, error = plan(capsys, "ling-flash", "--memory-limit 16GiB")
    tiers = report["tiered"][0]["tiers"]
    assert status == 1 and "--expert-memory" in error
    assert (
        tiers["gpu_bytes"] == 0 < tiers["ram_bytes"] < 2**34 and tiers["disk_bytes"] == 31 * 256 * 3 * 4096 * 1024 * 2
    )


def test_an_8_bit_cache_yarn_and_stages(capsys):
    plain, small, staged = (
        plan(capsys, "ling-mini", f"--gpu h100 {flags}")[1]["recommended"]
        for flags in ("", "--kv-cache int8 --yarn 4", "--pp 2")
    )
    assert small["cache_tokens"] / plain["cache_tokens"] == pytest.approx(512 / 272, rel=0.01)
    assert (small["context"], settings_of(small).kv_cache, settings_of(small).yarn) == (131072, "int8", 4)
    assert staged["weight_bytes"] < 0.55 * plain["weight_bytes"] and settings_of(staged).pp == 2


@pytest.mark.parametrize("size", ["16GB", "16GiB", "15500MB", "15500MiB"])
def test_the_command_repeats_a_size_as_it_was_given(capsys, size):
    best = plan(capsys, "ling-mini", f"--gpu h100 --memory-limit {size}")[1]["recommended"]
    assert f"--memory-limit {size}" in best["command"]
