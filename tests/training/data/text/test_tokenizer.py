"""The tokenizers."""

import sys

import numpy as np
import pytest

from flax_xla_ops.training.data import load_tokenizer
from tests.training.data.text.helpers import TEXT


def test_bytes_decode_even_in_the_middle_of_a_character():
    tokenizer = load_tokenizer(None)
    assert tokenizer.decode(np.array(tokenizer.encode(TEXT), np.int32)) == TEXT
    assert tokenizer.decode(tokenizer.encode("a猫")[:-1]) == "a\N{REPLACEMENT CHARACTER}"


def test_unusable_tokenizer_is_explained(tokenizer_file, monkeypatch):
    tokenizer_file.write_text("[]")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a Hugging Face"):
        load_tokenizer(tokenizer_file)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"flax-xla-ops\[pretrained\]"):
        load_tokenizer(tokenizer_file)
