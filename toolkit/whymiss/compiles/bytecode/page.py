"""Bytecode before and after Dynamo, side by side, with its source a click away."""

import re
from functools import partial

from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.report import Choice, Code, Fold, Group, Heading, Remark, Sections
from whymiss.sensitive import Sensitive

_READING_AID = (
    "This source is a reading aid, decompiled with depyf. What runs is the transformed bytecode."
)
_PADDED_WIDTH = 24


def sections(bytecode: BytecodeAnalysis) -> Sections:
    """Both listings. Decompiling waits until someone asks for the source."""
    sides = {"Original bytecode": bytecode.original, "Transformed bytecode": bytecode.transformed}
    columns = [
        Group("column", [Heading(title), Code(_narrow(text))]) for title, text in sides.items()
    ]
    if bytecode.asked_for_source:
        return [Group("listings", columns), *_source(bytecode)]
    return [
        Group("listings", columns),
        Choice("button", [("Show source", partial(_source, bytecode))]),
    ]


def _narrow(listing: str) -> str:
    """A listing without the padding that `dis` puts in, so that operands stay in sight."""
    lines = re.sub(r"(\b[A-Z][A-Z_\d]+) {2,}", r"\1 ", listing).splitlines()
    used = {at for line in lines for at, sign in enumerate(line[:_PADDED_WIDTH]) if sign != " "}
    kept = [at for at in range(_PADDED_WIDTH) if at in used or at - 1 in used]
    return "\n".join(
        "".join(line[at : at + 1] for at in kept) + line[_PADDED_WIDTH:] for line in lines
    )


def _source(bytecode: BytecodeAnalysis) -> Sections:
    title = Heading("Transformed code as Python")
    if bytecode.source is None or bytecode.raw_source is None:
        failure = Sensitive(bytecode.failure, "It could not be decompiled.")
        return [title, Remark(failure + " The bytecode above is what runs.", "error")]
    raw = Fold(
        "Raw text, with profiler calls and dead statements", [Code(bytecode.raw_source, "python")]
    )
    return [
        title,
        Group("decompiled", [Code(bytecode.source, "python"), raw, Remark(_READING_AID)]),
    ]
