"""vLLM's block hashes, bit for bit. The pool needs none: they are made when someone looks."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence

import cbor2
import xxhash

FIXED_SEED = "vllm-none-hash"


def _pickled(value: object) -> bytes:
    return pickle.dumps(_unshared(value), protocol=5)


def _cbor(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


ALGORITHMS: dict[str, Callable[[object], bytes]] = {
    "sha256": lambda value: hashlib.sha256(_pickled(value)).digest(),
    "sha256_cbor": lambda value: hashlib.sha256(_cbor(value)).digest(),
    "xxhash": lambda value: xxhash.xxh3_128_digest(_pickled(value)),
    "xxhash_cbor": lambda value: xxhash.xxh3_128_digest(_cbor(value)),
}


def chain(
    blocks: Iterable[tuple[Sequence[int], tuple[object, ...]]], algorithm: str, seed: str
) -> Iterator[bytes]:
    """The hash of each block, given its tokens and its extra keys."""
    digest = ALGORITHMS[algorithm]
    parent = digest(seed)
    for tokens, extra_keys in blocks:
        parent = digest((parent, tuple(tokens), extra_keys or None))
        yield parent


def _unshared(value: object) -> object:
    """A copy whose strings are distinct objects, since pickle writes a repeat as a reference.

    In a server the tags are shared literals, and every other string is an object of its own.
    """
    if isinstance(value, str):
        return value if value == "mm" else value.encode().decode()
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return tuple(_unshared(item) for item in value)
    return value
