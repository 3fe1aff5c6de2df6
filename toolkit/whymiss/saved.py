"""The one format that results are saved in: versioned JSON, which never runs code."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from whymiss import credentials, files
from whymiss.errors import HoldsPromptsWarning, WhymissError

VERSION = 2

Data = TypeVar("Data")

_FIRST_KEY = re.compile(r'\s*\{\s*"(?:format|version|kind|data|holds_prompts)"\s*:')
_OUR_DATA = re.compile(r'(?<!\\)"(?:has_own_clock|aot_artifacts|prompt_length|failed_guards)"\s*:')
_MARK = re.compile(r'(?<!\\)"format"\s*:\s*"whymiss"')


class SavedResult(msgspec.Struct, omit_defaults=True):
    """What a result was made from. Findings are worked out again on opening."""

    kind: str
    """An `Analysis.kind`. It is in users' files, so it never changes."""
    data: Any
    holds_prompts: bool = False


class Pair(msgspec.Struct):
    before: SavedResult
    after: SavedResult


class _Envelope(msgspec.Struct):
    format: str
    version: int


def recognises(source: files.Source) -> bool:
    """Tell whether a file is a saved result, even a damaged one that no other reader should get."""
    if _MARK.search(source.head):
        return True
    # A tool that reorders keys may put the data first, and the format at the far end.
    if not _FIRST_KEY.match(source.head) or re.search(r"\}[ \t]*\n\{", source.head):
        return False
    return bool(_MARK.search(source.text()) or _OUR_DATA.search(source.head))


def kind_of(source: files.Source) -> str | None:
    """Return the kind of a saved result that starts as `write` left it."""
    start = re.match(r'{"format":"whymiss","version":\d+,"kind":"(\w+)"', source.head)
    return start[1] if start else None


def _as_text(value: object) -> str:
    return str(value) if isinstance(value, str) else repr(value)


def write(path: files.PathLike, result: SavedResult, *, warn: bool = True) -> Path:
    try:
        fields = msgspec.to_builtins(
            result, str_keys=True, enc_hook=_as_text, builtin_types=[bytes]
        )
        # These keys are our own. What only a user's name gives away was masked when it was read.
        secrets = credentials.Secrets(fields, by_name=False)
        if secrets.count:
            fields = secrets.masked(fields, credentials.hide_with_digest, by_name=False)
        document = {"format": "whymiss", "version": VERSION} | fields
        # Unlike msgspec's encoder, this one keeps NaN and takes lone surrogates.
        text = json.dumps(document, separators=(",", ":"), default=msgspec.to_builtins)
    except (TypeError, ValueError, RecursionError) as error:
        raise WhymissError.at(path, None, f"the result cannot be saved: {error}.") from None
    if len(text) > files.MAX_DOCUMENT_BYTES and str(path).endswith(".gz"):
        limit = f"{files.MAX_DOCUMENT_BYTES // files.MIB:,} MiB"
        raise WhymissError.at(path, None, f"would unpack to over {limit}. Leave out the .gz.")
    written = files.write_atomically(path, text.encode())
    if warn and result.holds_prompts:
        warn_of_prompts(written, stacklevel=5)
    return written


def warn_of_prompts(path: Path, stacklevel: int = 3) -> None:
    message = f"{path} holds prompts. To share the result without them, write a redacted report."
    warnings.warn(message, HoldsPromptsWarning, stacklevel=stacklevel)


def read(source: files.Source) -> SavedResult:
    """Read a saved result, leaving its data for `convert`."""
    # The limit is against small files that unpack to huge ones.
    size = source.path.stat().st_size if source.path else 0
    document = files.parse_json(source.text(max(files.MAX_DOCUMENT_BYTES, size)), source)
    envelope = convert(document, _Envelope, source)
    if envelope.version > VERSION:
        raise WhymissError.at(
            source,
            None,
            f"was saved in format {envelope.version}, and this whymiss reads up to format "
            f"{VERSION}. Upgrade whymiss to open it.",
        )
    return convert(document, SavedResult, source)


def convert(data: Any, shape: type[Data], source: object) -> Data:
    try:
        return msgspec.convert(data, shape, str_keys=True)
    except (msgspec.ValidationError, WhymissError) as error:
        raise damaged(source, error) from None


def damaged(source: object, reason: object) -> WhymissError:
    return WhymissError.at(source, None, f"the saved result is damaged: {str(reason).rstrip('.')}.")
