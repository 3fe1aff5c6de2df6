"""Builds each block's extra keys and hash, by the rules of each vLLM release.

The pools compare tokens and keys, so hashes are computed only when someone asks to see them.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

import cbor2
import xxhash

from whymiss.errors import check_choice
from whymiss.prefix.requests.model import Media, Request

ExtraKeys = tuple[object, ...]

ADAPTER_KEYS = ("none", "id", "name", "name_and_path")

FIXED_SEED = "vllm-none-hash"


@dataclass(frozen=True)
class Release:
    """Describes how one vLLM release keys and frees its blocks."""

    block_size: int = 64
    """The default on CUDA. A CPU server starts from 128."""
    adapter_key: str = "name_and_path"
    tagged: bool = True
    """Each extra key starts with its kind, so a salt cannot pass for an adapter's name."""
    media_offsets: bool = True
    media_overhang: bool = False
    """The last item also keys the next block, if it ends where that one starts decoding."""
    decode_sees_all_media: bool = True
    """Otherwise a block that fills while decoding is keyed by the last item alone."""
    reuses_partial_first: bool = True
    """A freed block with no hash goes to the front of the free queue, not to the back."""
    fixed_root: bool = True
    strips_billing_header: bool = True
    hashes_next_token: bool = True
    """With EAGLE or MTP, a hash covers the token after its block. Otherwise a hit loses a block."""
    has_retention_interval: bool = True
    spaces_states: bool = True
    """It starts with a retention interval above 0 for a model with recurrent state."""
    has_offloading_size: bool = True
    """`--kv-offloading-size` alone adds a CPU tier, as it does from 0.14."""


_V0_35 = Release()
_V0_20 = Release(
    block_size=16,
    adapter_key="name",
    tagged=False,
    decode_sees_all_media=False,
    reuses_partial_first=False,
    fixed_root=False,
    strips_billing_header=False,
    hashes_next_token=False,
    has_retention_interval=False,
)
_V0_11 = replace(
    _V0_20, adapter_key="id", media_offsets=False, media_overhang=True, has_offloading_size=False
)

RELEASES = {
    "vllm-0.36": replace(_V0_35, spaces_states=False),
    "vllm-0.35": _V0_35,
    "vllm-0.20": _V0_20,
    "vllm-0.11": _V0_11,
}


@dataclass(frozen=True)
class Rules:
    """Selects a vLLM release's prefix cache, with any part of its key changed.

    `Rules(adapter="none")` leaves the adapter out of the key, and `Rules("vllm-0.11",
    prompt_adapter=True)` adds the prompt adapter's id to the LoRA's.
    """

    release: str = "vllm-0.35"
    _: KW_ONLY
    adapter: Literal["none", "id", "name", "name_and_path"] | None = None
    """None is the release's own choice."""
    prompt_adapter: bool = False
    media: bool = True
    salt: bool = True
    algorithm: str = "sha256"
    seed: str | int | None = None
    """The server's PYTHONHASHSEED, which makes the root of every chain."""

    def __post_init__(self) -> None:
        check_choice("rules", self.release, RELEASES)
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        if self.adapter is not None:
            check_choice("adapter", self.adapter, ADAPTER_KEYS)


def parse_release(version: str) -> tuple[int, int] | None:
    """Return a vLLM version's major and minor numbers, or None if it names no release."""
    numbers = version.split(".")[:2]
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return None
    release = int(numbers[0]), int(numbers[1])
    return release if release > (0, 1) else None  # A source build with no tag calls itself 0.1.


def nearest_release(release: tuple[int, ...]) -> str:
    """Name the modelled release that is closest to a major and minor number."""
    minor = release[0] * 1000 + release[1]
    return min(RELEASES, key=lambda name: abs(int(name.rpartition(".")[2]) - minor))


def as_rules(rules: str | Rules) -> Rules:
    return rules if isinstance(rules, Rules) else Rules(rules)


def describe_rules(rules: Rules) -> str:
    stock = vars(Rules(rules.release))
    changed = [f"{name}={value!r}" for name, value in vars(rules).items() if value != stock[name]]
    return rules.release + (f" with {', '.join(changed)}" if changed else "")


class Keys(NamedTuple):
    """Holds the extra keys of a request's blocks: the usual ones, and exceptions by block."""

    usual: ExtraKeys
    special: dict[int, ExtraKeys]

    def at(self, block: int) -> ExtraKeys:
        return self.special.get(block, self.usual)

    def agree_until(self, other: "Keys", start: int, end: int) -> int:
        """Return the first block from `start` whose keys differ, or `end`."""
        if self.usual == other.usual:
            suspects = sorted(self.special.keys() | other.special.keys())
            differing = (n for n in suspects if start <= n < end and self.at(n) != other.at(n))
        else:
            differing = (n for n in range(start, end) if self.at(n) != other.at(n))
        return next(differing, end)


NO_KEYS = Keys((), {})


class KeyBuilder:
    """Builds a request's extra keys. Requests that are keyed alike share one `Keys`."""

    def __init__(self, rules: Rules, block_size: int) -> None:
        self._rules = rules
        self._release = RELEASES[rules.release]
        self._block_size = block_size
        self._known: dict[object, Keys] = {}

    def __call__(self, request: Request) -> Keys:
        if request.media:
            return self._keys(request)
        identity = request.adapter, request.salt, request.prompt_adapter_id
        if (keys := self._known.get(identity)) is None:
            keys = self._known[identity] = self._keys(request)
        return keys

    def _keys(self, request: Request) -> Keys:
        usual = self._adapter_keys(request)
        special: dict[int, ExtraKeys] = {}
        for item in request.media if self._rules.media else ():
            for block in self._blocks_of(item, request):
                offset = item.offset - block * self._block_size
                parts = (
                    [item.identifier, offset] if self._release.media_offsets else [item.identifier]
                )
                special[block] = (*special.get(block, usual), self._key("mm", *parts))
        if request.salt and self._rules.salt:
            special[0] = (*special.get(0, usual), self._key("cache_salt", request.salt))
        return Keys(usual, special)

    def _adapter_keys(self, request: Request) -> ExtraKeys:
        keys = []
        choice = self._rules.adapter or self._release.adapter_key
        if (lora := request.adapter) and choice != "none":
            parts: dict[str, ExtraKeys] = {
                "id": (lora.id,),
                "name": (lora.name,),
                "name_and_path": (lora.name, lora.path),
            }
            keys.append(self._key("lora", *parts[choice]))
        if self._rules.prompt_adapter and request.prompt_adapter_id is not None:
            keys.append(("prompt_adapter", request.prompt_adapter_id))
        return tuple(keys)

    def _blocks_of(self, item: Media, request: Request) -> range:
        size = self._block_size
        end, first_decoded = item.offset + item.length, request.prompt_length // size
        last = (end - 1) // size
        if item is not request.media[-1]:
            if not self._release.decode_sees_all_media:
                last = min(last, first_decoded - 1)
        elif self._release.media_overhang and end == first_decoded * size:
            last += 1
        return range(item.offset // size, last + 1)

    def _key(self, kind: str, *parts: object) -> object:
        if self._release.tagged:
            return (kind, *parts)
        return parts[0] if len(parts) == 1 else parts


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


def hash_chain(
    blocks: Iterable[tuple[Sequence[int], tuple[object, ...]]], algorithm: str, seed: str | bytes
) -> Iterator[bytes]:
    """Yield vLLM's hash of each block, bit for bit, after a seed or an earlier block's hash."""
    digest = ALGORITHMS[algorithm]
    parent = seed if isinstance(seed, bytes) else digest(seed)
    for tokens, extra_keys in blocks:
        parent = digest((parent, tuple(tokens), extra_keys or None))
        yield parent


def _unshared(value: object) -> object:
    """Copy a value so that equal strings are distinct, since pickle writes a repeat as a reference.

    In a server the tags are shared literals, and every other string is an object of its own.
    """
    if isinstance(value, str):
        return value if value == "mm" else value.encode().decode()
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return tuple(_unshared(item) for item in value)
    return value
