import bz2
import gzip
import lzma
import os
import resource
import stat
import subprocess
import sys
import zlib
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.files import decoding

TEXT = "first é\n\n  \nlast ✓"


def lines(given):
    with files.opened(given) as source:
        return list(source.lines())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_lines_keep_their_numbers_however_saved(tmp_path, newline, encoding, pack):
    (path := tmp_path / "log").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert lines(path) == [(1, "first é"), (4, "last ✓")]


@given(st.text("a\r\n", max_size=40), st.integers(1, 5))
def test_where_a_chunk_ends_changes_nothing(tmp_path_factory, text, chunk_bytes):
    (path := tmp_path_factory.mktemp("chunks") / "log").write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_CHUNK_BYTES", chunk_bytes)
        with files.opened(path) as source:
            assert b"".join(block for _, block in source.blocks()).decode() == path.read_text()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")), st.data())
def test_a_stray_byte_changes_only_itself_and_is_counted(text, data):
    places = sorted(data.draw(st.sets(st.integers(0, len(text)), min_size=1, max_size=3)))
    pieces = [text[start:end] for start, end in pairwise([0, *places, None])]
    source = files.Source.from_bytes("log", b"\x96".join(piece.encode() for piece in pieces))
    assert source.text() == "\ufffd".join(pieces)
    [note] = source.damage
    assert note.startswith(f"log, line {pieces[0].count(chr(10)) + 1}: read {len(places)} byte")


def test_compression_is_known_by_content_and_not_by_name(tmp_path):
    (tmp_path / "plain.gz").write_text(TEXT)
    (tmp_path / "packed.txt").write_bytes(bz2.compress(TEXT.encode()))
    assert [files.read_text(path) for path in tmp_path.iterdir()] == [TEXT, TEXT]


@pytest.mark.parametrize("length", [300, 30_000])
def test_cut_gzip_data_loses_only_what_was_cut(length):
    text = "".join(f"{number**5}\n" for number in range(length)).encode()
    cut = gzip.compress(text)[:-200]
    whole = zlib.decompressobj(31).decompress(cut)
    source = files.Source.from_bytes("log", cut)
    assert (source.text().encode(), source.is_cut) == (whole, True)


@pytest.mark.parametrize(
    "spoil", [lambda z: z + b"\n", lambda z: z + b"more", lambda z: z[:-8] + b"1234" + z[-4:]]
)
def test_gzip_data_with_a_bad_ending_is_read_whole_with_a_note(spoil):
    source = files.Source.from_bytes("log", spoil(gzip.compress(TEXT.encode())))
    assert list(source.lines()) == [(1, "first é"), (4, "last ✓")]
    assert (len(source.damage), source.is_cut) == (1, False)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (gzip.compress(b"abc" * 100)[:-12], "cut short"),
        (b"\x1f\x8b" + b"junk" * 9, "cannot be read"),
    ],
    ids=["cut gzip", "damaged gzip"],
)
def test_what_cannot_be_read_is_named(tmp_path, contents, cause):
    (path := tmp_path / "log").write_bytes(contents)
    with pytest.raises(WhymissError, match=f"log: .*{cause}"):
        files.read_text(path)


def test_json_errors_count_lines_from_where_the_text_starts():
    with pytest.raises(WhymissError, match=r"log, line 12: is not valid JSON"):
        files.parse_json('{\n"a": 1,\n}', "log", line=10)


@pytest.mark.parametrize("depth", [files.MAX_NESTING + 1, 200_000])
def test_deep_nesting_is_refused(depth):
    assert files.parse_json("[" * files.MAX_NESTING + "]" * files.MAX_NESTING, "log")
    with pytest.raises(WhymissError, match="nests deeper"):
        files.parse_json("[" * depth + "]" * depth, "log")


TRACE_START = b'V1225 02:32:06.845000 1 torch/a.py:1] {"dynamo_start": {}}\n'


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize(
    ("start", "filler", "limit"),
    [
        (TRACE_START, b"a", "line is longer|times its size"),
        (TRACE_START, b"\t\n", "times its size"),
        (b'{"format": "whymiss", "data": "', b"a", "times its size"),
        (b'{"prompt_token_ids": [', b"1,", "line is longer|times its size"),
    ],
)
def test_a_gzip_bomb_is_refused_under_a_memory_cap(tmp_path, start, filler, limit):
    member = gzip.compress(filler * (16 * files.MIB // len(filler)))
    (path := tmp_path / "bomb.gz").write_bytes(gzip.compress(start) + member * 512)  # 8 GiB

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * files.MIB, 1024 * files.MIB))

    command = [sys.executable, "-m", "whymiss", "explain", path]
    ended = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert ended.returncode == 2
    assert any(words in ended.stderr for words in limit.split("|"))


def test_a_line_past_the_limit_is_refused_by_number(tmp_path):
    with (path := tmp_path / "log").open("wb") as file:
        file.write(b"short\n" + b"x" * (files.MAX_LINE_BYTES + 1))
    with pytest.raises(WhymissError, match="line 2: the line is longer than the limit of 64 MiB"):
        lines(path)


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    path = files.write_atomically(tmp_path / "run.json", b"old")

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(WhymissError, match=r"run.json: cannot be written: No space"):
        files.write_atomically(path, b"new")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("run.json", b"old")]


def test_writing_keeps_a_files_mode_and_any_link_to_it(tmp_path):
    (target := tmp_path / "run.json").write_bytes(b"old")
    target.chmod(0o600)
    (link := tmp_path / "latest.json").symlink_to(target)
    files.write_atomically(link, b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_writing_to_a_pipe_leaves_it_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    files.check_writable(pipe)
    files.write_atomically(pipe, b"new")
    assert (os.read(reader, 10), pipe.is_fifo()) == (b"new", True)
    os.close(reader)
