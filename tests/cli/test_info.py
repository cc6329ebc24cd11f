import json

from ling.cli.main import main
from tests.model.support import SHAPES


def test_counts_from_the_config_alone(capsys):
    assert main(["info", "--model", str(SHAPES / "ling-mini"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["parameters"] == 16_255_643_392
    assert report["active_parameters"] == 16_255_643_392 - 19 * 248 * 3 * 512 * 2048
    assert (report["weight_bytes"]["bfloat16"], report["kv_bytes_per_token"]) == (32_511_296_512, 40_960)


def test_plain_report(capsys):
    assert main(["info", "--model", str(SHAPES / "smollm2")]) == 0
    text = capsys.readouterr().out
    assert "134,515,008" in text and "0.27 GB in bfloat16" in text and "Experts" not in text


def test_a_missing_folder_is_one_line(capsys, tmp_path):
    assert main(["info", "--model", str(tmp_path / "absent")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "There is no folder" in line
