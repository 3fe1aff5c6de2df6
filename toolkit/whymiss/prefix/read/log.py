"""`read_log`: any source of requests as a `Log`, in the order that they are to be served."""

from collections.abc import Mapping
from typing import Any

from whymiss import files
from whymiss.prefix.cache.rules import RELEASES, Rules
from whymiss.prefix.cache.simulation import without_garbage_collection
from whymiss.prefix.read import formats
from whymiss.prefix.read.adapters import Adapters
from whymiss.prefix.read.reading import Reading
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log


def read_log(
    source: Any,
    rules: Rules,
    tokenizer: Any = None,
    chat_template: files.PathLike | None = None,
    *,
    block_size: int | None = None,
    adapters: Adapters | None = None,
    fields: Mapping[str, str] | None = None,
    order: str = "time",
    skip_bad_lines: bool = False,
    progress: bool = False,
) -> Log:
    reading = Reading(
        tokenizer,
        tokenizers.read_template(chat_template),
        adapters or Adapters(None, None),
        RELEASES[rules.release],
        block_size,
    )
    with without_garbage_collection():
        return formats.read(source, reading, skip_bad_lines, progress)
