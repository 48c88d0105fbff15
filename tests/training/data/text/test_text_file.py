"""Reading text files in chunks."""

import tracemalloc

import numpy as np
import pytest
import tokenizers

from flax_xla_ops.training.data import load_dataset
from flax_xla_ops.training.data._text import text_file
from tests.training.data.helpers import all_targets, concat_batches
from tests.training.data.text.helpers import TEXT, load_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_byte_order_marks_and_line_endings_change_nothing(tmp_path, monkeypatch, encoding, newline):
    clean = load_text(tmp_path / "clean.txt", TEXT.encode())
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", 7)
    saved = load_text(tmp_path / "saved.txt", TEXT.replace("\n", newline).encode(encoding))
    assert (all_targets(saved.train), saved.fingerprint) == (
        all_targets(clean.train),
        clean.fingerprint,
    )


def test_chunks_tokenize_as_the_full_text_does(tmp_path, monkeypatch, tokenizer_file):
    reference = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    want = reference.encode(TEXT, truncation=None).ids
    assert len(want) < len(TEXT)
    assert max(want) > 255
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", 13)
    data = load_text(tmp_path / "a.txt", TEXT.encode(), tokenizer_file=tokenizer_file, context=1)
    assert all_targets(data.train) + all_targets(data.test) == want[1:]
    assert data.tokenizer.size == 262
    assert data.tokenizer.decode(np.array(want)) == TEXT


@pytest.mark.parametrize("unit", [b"some words\n", b"onelongword"])
def test_memory_stays_flat_with_ten_times_the_text(tmp_path, unit):
    def peak(repeats):
        (tmp_path / "a.txt").write_bytes(unit * repeats)
        tracemalloc.start()
        try:
            concat_batches(
                load_dataset(tmp_path / "a.txt", task="text").train.batches(8, seed=0), 5
            )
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
        load_text(tmp_path / "a.txt", contents)
