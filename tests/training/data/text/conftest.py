"""A small Hugging Face tokenizer."""

import json

import pytest


@pytest.fixture
def tokenizer_file(tmp_path):
    """A byte-level BPE as in GPT-2, in a file that asks for truncation to 4 tokens."""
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
