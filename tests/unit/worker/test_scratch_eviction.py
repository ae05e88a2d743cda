"""Retained map output must not fill the disk that running jobs need."""

import shutil
from pathlib import Path
from types import SimpleNamespace

from zmr.units import GB
from zmr.worker.scratch import ScratchDirectory


def test_retained_map_output_is_evicted_oldest_first_while_disk_space_is_low(tmp_path, monkeypatch):
    def get_disk_usage(_):
        return SimpleNamespace(total=100 * GB, free=(3 - len(list(tmp_path.glob("maps-*")))) * 3 * GB)

    scratch = ScratchDirectory(tmp_path)
    active, older, newer = "a" * 32, "b" * 32, "c" * 32
    for fingerprint in (active, older, newer):
        Path(scratch.open_stage(fingerprint), "0-0").write_bytes(b"map output")
    scratch.retain_stage(older)
    scratch.retain_stage(newer)
    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)

    scratch.remove_expired_directories(3600, 100 * GB)

    assert sorted(path.name for path in tmp_path.glob("maps-*")) == [f"maps-{active}", f"maps-{newer}"]
    scratch.close()
