import os
import stat
from pathlib import Path

import numpy as np
import pytest
from support import write_noise

from seqbatch import scan_lengths
from seqbatch._base.atomic import atomic_write
from seqbatch.audio import MFCCDataset

DATA = [[0] * n for n in range(1, 5)]


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


def test_a_replaced_file_keeps_its_mode_and_a_link_stays_one(tmp_path):
    (tmp_path / "own").touch(0o600)
    (tmp_path / "link").symlink_to("own")
    write(tmp_path / "link")
    assert (tmp_path / "own").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "own").stat().st_mode) == 0o600


def test_errors_name_the_users_file(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for name in ("pipe", "file/under", "x" * 300):
        with pytest.raises(OSError, match=f"{name}'$"):
            write(tmp_path / name)
    monkeypatch.setattr(os, "access", lambda path, _: path.is_dir())  # root may write anything
    with pytest.raises(PermissionError, match="read-only"):
        write(tmp_path / "file")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "pipe"]


@pytest.mark.parametrize(
    "save",
    [
        lambda file: file.write(b"id,note\n1,keep me\n"),
        lambda file: file.write(b"7"),
        lambda file: np.save(file, np.arange(4)),
        lambda file: np.savez(file, lengths=np.arange(4)),
        lambda file: np.savez(file, header=np.array("a user's own"), lengths=np.arange(4)),
    ],
)
def test_a_file_that_is_no_length_cache_is_left_alone(tmp_path, save):
    with open(tmp_path / "notes", "wb") as file:
        save(file)
    before = (tmp_path / "notes").read_bytes()
    with pytest.warns(UserWarning, match="notes.*not a length cache") as warned:
        assert scan_lengths(DATA, cache=tmp_path / "notes").tolist() == [1, 2, 3, 4]
    assert (len(warned), (tmp_path / "notes").read_bytes()) == (1, before)


@pytest.mark.parametrize("kept", [0, 2, 35, 200, 299, 300, -1])
def test_a_cache_that_is_cut_off_anywhere_is_rebuilt(tmp_path, caplog, kept):
    cache = tmp_path / "lengths"
    scan_lengths(DATA, cache=cache)
    whole = cache.read_bytes()
    cache.write_bytes(whole[:kept])
    with caplog.at_level("INFO", "seqbatch"):
        scan_lengths(DATA, cache=cache)
    assert "damaged" in caplog.text
    assert cache.stat().st_size == len(whole)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    scan_lengths(DATA, cache="~/lengths")
    MFCCDataset([write_noise(tmp_path / "a.wav", 800)], cache="~/features")[0]
    assert {"features", "lengths"} <= set(os.listdir("home"))  # a kernel may be kept there too
    assert not Path("~").exists()


def test_a_cache_under_an_inaccessible_folder_is_a_warning(tmp_path, monkeypatch):
    def stat_as_stranger(path, *arguments, real=os.stat, **options):
        if "locked" + os.sep in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path, *arguments, **options)

    (tmp_path / "locked").mkdir()
    monkeypatch.setattr(os, "stat", stat_as_stranger)
    monkeypatch.setattr(os, "access", lambda path, _: path.name != "locked")
    with pytest.warns(UserWarning, match="cannot be written"):
        assert len(scan_lengths(DATA, cache=tmp_path / "locked" / "lengths")) == 4
    with pytest.warns(UserWarning, match="cannot be written"):
        MFCCDataset([write_noise(tmp_path / "a.wav", 800)], cache=tmp_path / "locked" / "mfcc")[0]
