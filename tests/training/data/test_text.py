"""Text files and tokenizers."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops.training.data import NO_LABEL, load_dataset, load_tokenizer
from flax_xla_ops.training.data._text import text_file
from tests.training.data.test_data import joined

TEXT = "The café at the corner,\n\n  where the 猫 sat\nthere.\n" * 20


def load(path, contents, **options):
    path.write_bytes(contents)
    return load_dataset(path, task="text", **options)


def targets(split):
    _, tokens = joined(split.each_once(3))
    return tokens[tokens != NO_LABEL].tolist()


@pytest.fixture
def tokenizer_file(tmp_path):
    """Byte-level pairs as in GPT-2, in a file that asks for everything to be cut to 4 tokens."""
    merges = [["h", "e"], ["t", "he"], ["Ġ", "the"], ["Ċ", "Ċ"], ["a", "t"], ["Ġ", "Ġ"]]
    tokens = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    vocabulary = {token: number for number, token in enumerate([*tokens, *map("".join, merges)])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    return tmp_path / "tokenizer.json"


@given(length=st.integers(20, 400), context=st.integers(1, 16))
def test_windows_tile_the_text_and_test_each_last_token_once(tmp_path, length, context):
    tokens = np.random.default_rng(length).integers(32, 127, length).tolist()
    data = load(tmp_path / "a.txt", bytes(tokens), context=context)
    trained = len(tokens) - len(tokens) // 10
    whole = (trained - 1) // context * context
    assert (len(data.train) * context, data.shape) == (whole, (context,))
    assert targets(data.train) == tokens[1 : whole + 1]
    assert targets(data.test) == tokens[trained:]
    assert joined(data.train.each_once(1))[0].ravel().tolist() == tokens[:whole]
    inputs = joined(data.test.each_once(1))[0].ravel().tolist()
    assert inputs[: len(tokens) - trained] == tokens[trained - 1 : -1]
    assert min(inputs) >= 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_marks_and_line_ends_change_nothing(tmp_path, monkeypatch, encoding, newline):
    clean = load(tmp_path / "clean.txt", TEXT.encode())
    monkeypatch.setattr(text_file, "PIECE_CHARACTERS", 7)
    saved = load(tmp_path / "saved.txt", TEXT.replace("\n", newline).encode(encoding))
    assert (targets(saved.train), saved.fingerprint) == (targets(clean.train), clean.fingerprint)


def test_fingerprint_follows_text_context_and_tokenizer(tmp_path, tokenizer_file):
    variants = [
        load(tmp_path / "a.txt", TEXT.encode()),
        load(tmp_path / "a.txt", TEXT.replace("sat", "sit", 1).encode()),
        load(tmp_path / "a.txt", TEXT.encode(), context=8),
        load(tmp_path / "a.txt", TEXT.encode(), tokenizer_file=tokenizer_file),
    ]
    assert len({data.fingerprint for data in variants}) == 4


def test_pieces_tokenize_as_the_whole_text_does(tmp_path, monkeypatch, tokenizer_file):
    reference = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    want = reference.encode(TEXT, truncation=None).ids
    assert len(want) < len(TEXT)
    assert max(want) > 255
    monkeypatch.setattr(text_file, "PIECE_CHARACTERS", 13)
    data = load(tmp_path / "a.txt", TEXT.encode(), tokenizer_file=tokenizer_file, context=1)
    assert targets(data.train) + targets(data.test) == want[1:]
    assert data.tokenizer.size == 262
    assert data.tokenizer.decode(np.array(want)) == TEXT


def test_bytes_decode_even_in_the_middle_of_a_character():
    tokenizer = load_tokenizer(None)
    assert tokenizer.decode(np.array(tokenizer.encode(TEXT), np.int32)) == TEXT
    assert tokenizer.decode(tokenizer.encode("a猫")[:-1]) == "a\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("unit", [b"some words\n", b"onelongword"])
def test_memory_stays_flat_with_ten_times_the_text(tmp_path, unit):
    def peak(repeats):
        (tmp_path / "a.txt").write_bytes(unit * repeats)
        tracemalloc.start()
        try:
            joined(load_dataset(tmp_path / "a.txt", task="text").train.batches(8, seed=0), 5)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200_000) < 1.1 * peak(20_000)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "too short: it leaves 0 tokens"),
        (b"x" * 71, "leaves 64 tokens to train on, and a context of 64 needs 65"),
        ("café".encode("cp1252") * 50, "not UTF-8 text.*0xe9"),
        (TEXT.encode("utf-16"), "not UTF-8 text"),
        ("plain".encode("utf-16-le") * 50, "not UTF-8 text.*zero bytes"),
    ],
    ids=["empty", "short", "cp1252", "utf-16", "utf-16 unmarked"],
)
def test_unusable_text_is_explained(tmp_path, contents, message):
    with pytest.raises(ValueError, match=rf"a\.txt is .*{message}"):
        load(tmp_path / "a.txt", contents)


def test_text_takes_no_augmentation(tmp_path):
    with pytest.raises(ValueError, match="Text takes none"):
        load(tmp_path / "a.txt", TEXT.encode()).train.batches(2, seed=0, augment=["flip"])


def test_unusable_tokenizer_is_explained(tokenizer_file, monkeypatch):
    tokenizer_file.write_text("[]")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a Hugging Face"):
        load_tokenizer(tokenizer_file)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"flax-xla-ops\[pretrained\]"):
        load_tokenizer(tokenizer_file)
