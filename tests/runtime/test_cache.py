import os
import shutil
import stat
from pathlib import Path

import pytest

from sparsa.runtime.build import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    folder = tmp_path / "not" / "there" / "yet"
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(folder))
    return folder


def files(root):
    return [path for path in root.rglob("*") if path.is_file()]


def test_an_entry_is_built_once_in_a_private_directory(root):
    assert cache.read_or_build("kind", "key", lambda: b"first") == b"first"
    assert cache.read_or_build("kind", "key", lambda: b"second") == b"first"
    assert len(files(root)) == 1
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [root, *root.rglob("*")])


def test_the_default_directory_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("SPARSA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "sparsa"


def test_keys_tell_apart_where_parts_end():
    assert cache.make_key("x", "ab", "c") != cache.make_key("x", "a", "bc")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:10], lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_mended(root, damage):
    cache.write("kind", "key", b"payload")
    (entry,) = files(root)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read_or_build("kind", "key", lambda: b"rebuilt") == b"rebuilt"
    assert cache.read("kind", "key") == b"rebuilt"


def test_an_entry_under_another_name_is_a_miss(root):
    cache.write("kind", "key", b"payload")
    (entry,) = files(root)
    entry.rename(entry.with_name("other"))
    assert cache.read("kind", "other") is None


def test_an_entry_that_others_can_write_is_a_miss(root):
    cache.write("kind", "key", b"payload")
    files(root)[0].chmod(0o666)
    assert cache.read("kind", "key") is None


def test_a_directory_that_cannot_be_made_is_not_fatal(tmp_path):
    (tmp_path / "not").write_text("a file in the way")
    assert not cache.write("kind", "key", b"payload")
    assert cache.read_or_build("kind", "key", lambda: b"payload") == b"payload"


def test_a_read_only_directory_serves_hits_and_builds_misses(root):
    cache.write("kind", "old", b"stored")
    folder = files(root)[0].parent
    folder.chmod(0o500)
    try:
        assert cache.read_or_build("kind", "old", lambda: b"built") == b"stored"
        assert cache.read_or_build("kind", "new", lambda: b"built") == b"built"
    finally:
        folder.chmod(0o700)


def test_a_failed_write_leaves_no_draft(root):
    (root / "v1" / "kind" / "key").mkdir(parents=True)
    assert not cache.write("kind", "key", b"payload")
    assert files(root) == []


def test_reading_records_the_use(root):
    cache.write("kind", "key", b"payload")
    (entry,) = files(root)
    os.utime(entry, (0, 0))
    cache.read("kind", "key")
    assert entry.stat().st_mtime > 0


def test_a_version_1_entry_is_still_read(root):
    entry = root / "v1" / "kind" / "key"
    entry.parent.mkdir(parents=True)
    shutil.copyfile(Path(__file__).parent.parent / "fixtures" / "cache_entry_v1.bin", entry)
    entry.chmod(0o600)
    assert cache.read("kind", "key") == b"payload"
