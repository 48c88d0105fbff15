"""Windows of tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.training.data.helpers import all_targets, concat_batches
from tests.training.data.text.helpers import TEXT, load_text


@given(length=st.integers(20, 400), context=st.integers(1, 16))
def test_windows_tile_the_text_and_test_each_last_token_once(tmp_path, length, context):
    tokens = np.random.default_rng(length).integers(32, 127, length).tolist()
    data = load_text(tmp_path / "a.txt", bytes(tokens), context=context)
    num_train = len(tokens) - len(tokens) // 10
    covered = (num_train - 1) // context * context
    assert (len(data.train) * context, data.shape) == (covered, (context,))
    assert all_targets(data.train) == tokens[1 : covered + 1]
    assert all_targets(data.test) == tokens[num_train:]
    assert concat_batches(data.train.each_once(1))[0].ravel().tolist() == tokens[:covered]
    inputs = concat_batches(data.test.each_once(1))[0].ravel().tolist()
    assert inputs[: len(tokens) - num_train] == tokens[num_train - 1 : -1]
    assert min(inputs) >= 0


def test_fingerprint_follows_text_context_and_tokenizer(tmp_path, tokenizer_file):
    variants = [
        load_text(tmp_path / "a.txt", TEXT.encode()),
        load_text(tmp_path / "a.txt", TEXT.replace("sat", "sit", 1).encode()),
        load_text(tmp_path / "a.txt", TEXT.encode(), context=8),
        load_text(tmp_path / "a.txt", TEXT.encode(), tokenizer_file=tokenizer_file),
    ]
    assert len({data.fingerprint for data in variants}) == 4


def test_text_takes_no_augmentation(tmp_path):
    with pytest.raises(ValueError, match="Text takes none"):
        load_text(tmp_path / "a.txt", TEXT.encode()).train.batches(2, seed=0, augment=["flip"])
