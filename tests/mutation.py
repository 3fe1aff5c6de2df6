"""Damaged copies of a good file, for the property test that every parser has."""

from hypothesis import strategies as st

from whymiss import files

_SPLINTERS = [b"", b"null", b"[]", b"{}", b'"x"', b"-1", b"1e999", b"true", b"\n", b"\xff", b"\t"]


@st.composite
def mutations(draw, original):
    data = original
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        length = draw(st.sampled_from([0, 1, 2, 5, 20, 400, len(data)]))
        patch = draw(st.sampled_from(_SPLINTERS) | st.binary(max_size=4))
        data = data[:start] + patch + data[start + length :]
    return data


def read_with(reader, path):
    """Read a file with one format's reader, even if the damage has made it hard to recognise."""
    with files.opened(path, warn=False) as source:
        return reader.read(source)
