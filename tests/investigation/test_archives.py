"""An archive writes nothing outside a private folder, leaves nothing behind, and has limits."""

import gzip
import io
import os
import stat
import tarfile
import tempfile
import threading
import warnings
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.investigation.evidence import MADE_UP, filled, skipped
from tests.mutation import mutations
from whymiss.errors import DamagedInputWarning
from whymiss.files import archives, decoding
from whymiss.investigation import inventory

LOG = (MADE_UP / "hidden-stall.log").read_bytes()


def tar(contents, **odd_members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, (kind, target) in odd_members.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, str(target)
            archive.addfile(member)
        for name, content in contents.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def tgz(contents):
    return gzip.compress(tar(contents), 1, mtime=0)


def zipped(contents):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            member = name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name)
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


@pytest.fixture
def investigate(tmp_path, monkeypatch):
    """Investigates some bytes, and checks that no other file is there afterwards."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def investigate(data):
        (tmp_path / "given").write_bytes(data)
        try:
            return wm.investigate(tmp_path / "given")
        finally:
            assert {path.name for path in tmp_path.rglob("*")} == {"given", "temporary"}

    return investigate


@pytest.mark.parametrize("pack", [tar, zipped])
def test_no_member_is_written_outside_the_private_folder(pack, investigate, tmp_path):
    names = ["../../../up.log", "a/../../../../up.log", "x" * 300, "deep/" * 99 + "a"]
    found = investigate(pack({**dict.fromkeys(names, LOG), f"{tmp_path}/absolute.log": LOG}))
    assert list(skipped(found)) == names
    assert found.starts.file[0].endswith("/absolute.log")


def test_links_and_devices_are_never_made(investigate, tmp_path):
    odd = {
        "out": (tarfile.SYMTYPE, tmp_path),
        "hard": (tarfile.LNKTYPE, tmp_path / "given"),
        "pipe": (tarfile.FIFOTYPE, ""),
    }
    assert list(skipped(investigate(tar({"out/a.log": LOG}, **odd)))) == list(odd)
    (link := zipfile.ZipInfo("out")).external_attr = stat.S_IFLNK << 16
    assert list(skipped(investigate(zipped({link: str(tmp_path), "out/a.log": LOG})))) == ["out"]


@pytest.mark.parametrize("pack", [tgz, zipped])
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_MEMBERS": 2}, "limit of 2 files"),
        ({"MAX_UNPACKED_BYTES": 1 << 20}, "limit of 1 MiB"),
        ({"MAX_LINE_BYTES": 2 << 20, "MAX_EXPANSION": 20}, "over 20 times its size"),
    ],
)
def test_an_archive_past_a_limit_is_refused(pack, limits, message, investigate, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(archives if hasattr(archives, name) else decoding, name, value)
    with pytest.raises(wm.WhymissError, match=f"^given: .*{message}"):
        investigate(pack({"a.log": LOG, "b": bytes(3 << 20), "c": b""}))


def test_a_header_counts_towards_the_limit(investigate, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(wm.WhymissError, match="limit of 1 MiB"):
        investigate(tgz({"x" * (2 << 20): b""}))


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "MAX_FILES", 3)
    with pytest.raises(wm.WhymissError, match="limit of 3 files"):
        wm.investigate(filled(tmp_path, dict.fromkeys("abcd", "")))


def test_archives_nest_only_so_deep(investigate):
    inner = tar({"b.log": LOG, "3.zip": zipped({"c.log": LOG})})
    found = investigate(zipped({"1.tgz": tgz({"2.tar": inner})}))
    assert list(found.starts.file) == ["1.tgz/2.tar/b.log"]
    assert "limit" in skipped(found)["1.tgz/2.tar/3.zip"]


def test_a_folder_that_holds_its_own_archive_counts_each_file_once(tmp_path):
    found = wm.investigate(filled(tmp_path, {"a.log": LOG, "all.tgz": tgz({"a.log": LOG})}))
    assert skipped(found) == {"all.tgz/a.log": "it is a copy of a.log."}


@pytest.mark.parametrize("length", [2048, 2100, 3000])
def test_a_cut_archive_gives_the_files_that_are_whole(length, investigate):
    with pytest.warns(DamagedInputWarning, match="given: the archive is damaged or cut short"):
        found = investigate(tar({"a.log": LOG, "b.log": LOG})[:length])
    assert list(found.files.file) == ["a.log"]


def test_an_archive_may_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=pipe.write_bytes, args=[zipped({"a.log": LOG})])).start()
    assert list(wm.investigate(pipe).starts.file) == ["a.log"]
    writer.join()


def test_load_sends_an_archive_to_investigate(tmp_path):
    with pytest.raises(wm.WhymissError, match="Give it to investigate"):
        wm.load(filled(tmp_path, {"a.tgz": tgz({"a.log": LOG})}) / "a.tgz")


@settings(max_examples=150)
@given(st.sampled_from([tar, tgz, zipped]).flatmap(lambda pack: mutations(pack({"d/a.log": LOG}))))
def test_a_damaged_archive_gives_a_result_or_a_clear_error(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "damaged-archive").write_bytes(data)
    with suppress(wm.WhymissError), warnings.catch_warnings(action="ignore"):
        found = wm.investigate(path)
        assert found.files.kind.notna().any()
        assert (found.files.kind.isna() == found.files.skipped.notna()).all()
        assert repr(found)
