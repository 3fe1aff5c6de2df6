"""Whether the C++ kernels of an entry are still built.

An entry holds their source. Their libraries lie elsewhere in the folder, each beside a copy of its
source, under a name that depends on the compiler's command. So they are matched by source.
"""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import xxhash

from whymiss import files, provenance
from whymiss.compiles.inductor.contents import Kernels

_BINDINGS = b"// Python bindings to call"
_MOST_BYTES = 16 * files.MIB
_CPP_KERNEL = "async_compile.cpp_pybinding("
_OTHER_KERNEL = re.compile(r"async_compile\.(?!cpp_pybinding|wait)\w+\(|CodeCache\.load")


class KernelIndex:
    def __init__(self, root: Path, is_whole: bool) -> None:
        """`is_whole` says that `root` is a cache folder, and not just where `fxgraph` was put."""
        self._root, self._is_whole = root, is_whole

    def state_of(self, code: str) -> Kernels:
        """What the folder shows of the kernels in an entry's generated code."""
        sources = [part.split("'''", 2)[1:2] for part in code.split(_CPP_KERNEL)[1:]]
        if not code or not all(sources):
            return "unknown"
        built = [self._built.get(_digest(one.encode(errors="replace"))) for (one,) in sources]
        if False in built:
            return "lost"
        if None in built:
            # Libraries with no source that we can match may be this entry's.
            return "lost" if self._is_whole and not self._has_unmatched_library else "unknown"
        return "unknown" if _OTHER_KERNEL.search(code) else "built" if built else "none"

    @cached_property
    def _built(self) -> dict[bytes, bool]:
        built: dict[bytes, bool] = {}
        for path in self._root.glob("??/c*.cpp"):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= _MOST_BYTES:
                    provenance.note(path)
                    digest = _digest(path.read_bytes().partition(_BINDINGS)[0])
                    built[digest] = built.get(digest) or _has_a_library(path)
        return built

    @cached_property
    def _has_unmatched_library(self) -> bool:
        return not all(_is_there(one.with_suffix(".cpp")) for one in self._root.glob("??/c*.so"))


def _has_a_library(source: Path) -> bool:
    return any(_is_there(source.with_suffix(suffix)) for suffix in (".so", ".pyd"))


def _is_there(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _digest(source: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(source.split()))
