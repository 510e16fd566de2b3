"""Folders of generated files."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bittrue.graphs.errors import InputError
from bittrue.graphs.folder import check_folder, write_folder


def test_writers_at_once_leave_the_files_of_one(tmp_path):
    names = [f"rtl/{number}.hex" for number in range(30)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: write_folder(tmp_path, dict.fromkeys(names, b"%d" % run)), range(12)))
    assert len({(tmp_path / name).read_bytes() for name in names}) == 1
    check_folder(tmp_path, names)


def test_an_edited_file_is_refused_ahead_of_the_work(tmp_path):
    write_folder(tmp_path, {"a": b"ours", "b": b"ours"})
    (tmp_path / "b").write_bytes(b"theirs")
    check_folder(tmp_path, ["a", "c"])
    with pytest.raises(InputError, match="did not write"):
        check_folder(tmp_path, ["b"])


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BITTRUE_CACHE", str(tmp_path / "file" / "cache"))
    write_folder(tmp_path / "design", {"a": b"1"})
    assert (tmp_path / "design" / "a").read_bytes() == b"1"
