"""Text is tokenized in pieces, and must give the ids and the prompt that transformers gives."""

import random
import zlib

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from whymiss.prefix.requests import chat, piecewise, tokenizers
from whymiss.prefix.requests.model import Chat, Message

MARKERS = ["<s>", "</s>", "<|turn|>", "[INST]"]
ATOMS = [
    *MARKERS,
    *["<|im_start|>", "<|im_end|>", "<mask>", "<", ">", "|", "<|", "s>", "[", "_", "/", ".", "!?"],
    *["the", "The", "pump", "a", "b", "'s", "'LL", "7", "12345", "é", "e\u0301", "\u0301", "¨"],
    *["日本語", "。", "한", "\u1100", "\u1161", "👩‍👩‍👧", "🙂", "\u200d", "\u0600", "▁", "\0"],
    *[" "] * 14,
    *["  ", "\n", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x85", "\x1c", "\u180e"],
]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson }}{{ documents }}{{ mood }}{% for message in messages %}"
    "<|turn|>{{ message | tojson }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[INST]{% endif %}"
)


def awkward(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(ATOMS, k=rng.choice([0, 1, 3, 10, 60]))) for _ in range(count)]


def trained(pre_tokenizer=None, normalizer=None, added=(), train_with=None, **model):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, **model))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, train_with or pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(awkward(0, 300), trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(list(added))
    ends = [(name, tokenizer.token_to_id(name)) for name in MARKERS[:2]]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer


def byte_level(**options):
    return trained(pre.ByteLevel(add_prefix_space=False), **options)


def by_pattern(pattern):
    split = pre.Split(Regex(pattern), "isolated")
    return trained(pre.Sequence([split, pre.ByteLevel(False, use_regex=False)]), normalizers.NFC())


def flagged(content, **flags):
    return byte_level(added=[AddedToken(content, **{"normalized": False} | flags)])


def truncating():
    tokenizer = byte_level()
    tokenizer.enable_truncation(9)
    return tokenizer


def without(*names):
    return [marker for marker in MARKERS if marker not in names]


UNSPLIT = pre.Metaspace(prepend_scheme="first", split=False)
PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# How to make each, the markers that it is cut before, and whether it is cut at words.
KINDS = {
    "gpt-2": (byte_level, MARKERS, True),
    "prefix space": (lambda: trained(pre.ByteLevel()), MARKERS, True),
    "digits": (lambda: trained(pre.Sequence([pre.Digits(True), pre.ByteLevel()])), MARKERS, True),
    "llama 3": (lambda: by_pattern(LLAMA_3), MARKERS, True),
    "unknown pattern": (lambda: by_pattern(r"\S+ \S+|\s+(?!\S)|\s+"), MARKERS, False),
    "no pattern": (lambda: trained(pre.ByteLevel(use_regex=False)), MARKERS, False),
    "metaspace": (lambda: trained(pre.Metaspace()), MARKERS, True),
    "first prefix": (lambda: trained(UNSPLIT, train_with=pre.Metaspace()), MARKERS, True),
    "merges across words": (lambda: trained(UNSPLIT), MARKERS, False),
    "prepend": (lambda: trained(None, PREPEND), MARKERS, False),
    "strip": (lambda: byte_level(normalizer=normalizers.Strip()), MARKERS, False),
    "lstrip": (lambda: flagged("<s>", lstrip=True), without("<s>"), True),
    "rstrip": (lambda: flagged("<s>", rstrip=True), MARKERS, False),
    "single word": (lambda: flagged("<s>", single_word=True), without("<s>"), False),
    "normalized": (lambda: flagged("<s>", normalized=True), without("<s>"), True),
    "overlapping": (lambda: flagged(" <|"), without("<|turn|>"), True),
    "longer": (lambda: flagged("<s>\n", lstrip=True), without("<s>"), True),
    "two words": (lambda: flagged("a  "), MARKERS, False),
}


def assert_same_ids(theirs, texts):
    ours = tokenizers.load(theirs, " ".join(ATOMS))
    for number, text in enumerate(texts * 2):
        adds = number % 3 == 0
        expected = theirs.encode(text, add_special_tokens=adds)
        assert ours.encode(text, adds) == getattr(expected, "ids", expected), ascii(text)
    return ours._piecewise


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(piecewise, "_SHORT", 20)
    monkeypatch.setattr(piecewise, "MOST_BYTES", 50_000)


@pytest.mark.parametrize("kind", KINDS)
def test_text_is_cut_only_where_the_ids_stay_the_same(kind):
    make, markers, cuts_words = KINDS[kind]
    pieces = assert_same_ids(make(), awkward(1, 300))
    assert (sorted(pieces.markers), pieces.cuts_words) == (sorted(markers), cuts_words)


def test_nothing_is_cut_if_the_whole_text_or_chance_decides():
    assert assert_same_ids(truncating(), awkward(2, 50)) is None
    assert tokenizers.load(byte_level(dropout=0.5), None)._piecewise is None


@pytest.fixture
def wrap():
    from transformers import PreTrainedTokenizerFast

    def wrapped(backend, kind=PreTrainedTokenizerFast, **options):
        return kind(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options)

    return wrapped


def test_transformers_own_settings_and_code_are_honoured(wrap):
    class Shouting(type(wrap(byte_level()))):
        def encode(self, text, **options):
            return super().encode(text.upper(), **options)

    texts = awkward(3, 50)
    assert assert_same_ids(wrap(truncating()), texts).cuts_words
    assert assert_same_ids(wrap(byte_level(), split_special_tokens=True), texts) is None
    assert assert_same_ids(wrap(byte_level(), Shouting), texts) is None


def test_the_users_tokenizer_is_left_as_it_was(wrap):
    theirs = wrap(truncating())
    before = theirs.backend_tokenizer.to_str()
    chat.packed(Chat([Message("user", ["a b"], "")]), tokenizers.load(theirs, TEMPLATE))
    assert theirs.backend_tokenizer.to_str() == before


def test_chats_are_rendered_as_transformers_renders_them(wrap):
    theirs, rng = wrap(byte_level()), random.Random(4)
    extras = [{}, {}, {"name": None}, {"name": "x"}, {"reasoning": "hm"}]
    options = [
        {"add_generation_prompt": True},
        {"mood": "calm", "documents": [{"text": "é"}], "bos_token": "!"},
        {"continue_final_message": True},
    ]
    template = TEMPLATE + "{{ messages[-1].content }}"
    ours = tokenizers.load(theirs, template)
    for text in awkward(4, 200):
        turns = [{"role": "user", "content": f"{text}a"} | rng.choice(extras) for _ in range(2)]
        tools, chosen = rng.choice([None, [{"z": 1, "a": text}]]), rng.choice(options)
        expected = theirs.apply_chat_template(
            turns, tools, chat_template=template, tokenize=False, **chosen
        )
        assert ours.render(turns, tools, **chosen) == expected
    assert set(ours._renderer._agrees.values()) == {True}


def test_words_are_the_same_in_pieces_and_whole():
    words = tokenizers.load("words", None)
    for text in awkward(5, 500):
        pieces = words._PIECE.findall(text)
        assert words.encode(text) == [zlib.crc32(piece.encode()) >> 1 for piece in pieces]
        assert words.decode(words.encode(text)) == text


def test_the_encoding_cache_keeps_recent_pieces_and_drops_the_rest():
    asked = []
    known = piecewise.EncodingCache(lambda piece: asked.append(piece) or piece.encode())
    for number in range(10_000):
        assert known.joined(["usual", str(number)]) == b"usual%d" % number
    assert asked.count("usual") == 1
    assert len(known) + len(known._older) < 700


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "FacebookAI/xlm-roberta-base"],
)
def test_real_tokenizers_give_the_same_ids(name):
    from transformers import AutoTokenizer

    pieces = assert_same_ids(AutoTokenizer.from_pretrained(name), awkward(6, 3000))
    assert pieces.markers


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_joined_pieces_are_what_a_real_tokenizer_decodes(name):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    ours = tokenizers.load(theirs, None)
    for text in awkward(2, 300):
        ids = ours.encode(text)
        for part in (ids, ids[1:], ids[:-1]):
            assert ours.decode(part) == theirs.decode(part)
