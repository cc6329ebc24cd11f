import os

import numpy as np
import pytest
import torch

from ling.cache import KVCacheManager, pin_files
from ling.cache.pin_files import PinFiles
from ling.engine.pins import restore_pins
from ling.mesh import Mesh
from ling.settings import SettingsError
from tests.cache.test_host_tier import DEVICES

FINGERPRINT, KEYS = b"f" * 32, [bytes([n]) * 32 for n in range(3)]


def saved(folder, device="cpu"):
    cache = torch.randn(2, 9, 1, 16, 2, 8, device=device).bfloat16()
    files = PinFiles(folder, 0, FINGERPRINT, cache)
    files.save(KEYS, np.array([5, 2, 7])).result()
    return files, cache


def restored(folder, cache, fingerprint=FINGERPRINT):
    manager = KVCacheManager(cache.shape[1], 16)
    restore_pins(PinFiles(folder, 0, fingerprint, cache), manager, Mesh())
    manager.check([])
    return list(manager.pinned.values())


@pytest.mark.parametrize("device", DEVICES)
def test_prompts_come_back_and_share_their_beginning(tmp_path, device, monkeypatch):
    monkeypatch.setattr(pin_files, "_PIECE_BYTES", 2048)
    files, before = saved(folder := tmp_path / "pins", device)
    files.save(KEYS[:2], np.array([5, 2])).result()
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    short, long = restored(folder, after := torch.zeros_like(before))
    assert short == long[:2] and torch.equal(after[:, long], before[:, [5, 2, 7]])


def test_any_changed_byte_or_length_is_skipped_with_a_message(tmp_path, caplog):
    _, cache = saved(tmp_path)
    [path] = tmp_path.iterdir()
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in [*range(0, 200, 3), len(good) - 1]]
    for bad in [*flipped, b"", good[:50], good[:-1], good + b"\0"]:
        caplog.clear()
        path.write_bytes(bad)
        assert restored(tmp_path, cache) == [] and f"Skipped the pinned prompt {path}" in caplog.text


def test_the_message_names_the_cause(tmp_path, caplog, monkeypatch):
    _, cache = saved(tmp_path)
    assert restored(tmp_path, cache, b"g" * 32) == [] and "another model, precision or split" in caplog.text
    assert restored(tmp_path, cache[:, :6].clone()) == [] and "at most half" in caplog.text
    monkeypatch.setattr(pin_files, "VERSION", 2)
    assert restored(tmp_path, cache) == [] and "is version 1" in caplog.text
    with pytest.raises(SettingsError, match="--pin-dir"):
        saved(next(tmp_path.iterdir()))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "killed.rank0.pin.partial").touch()
    files, _ = saved(tmp_path)
    before = [path.read_bytes() for path in tmp_path.glob("*.pin")]
    monkeypatch.setattr(os, "fsync", full)
    assert isinstance(files.save(KEYS, np.array([1, 3, 4])).exception(), OSError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == before
