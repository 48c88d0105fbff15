"""The order of batches, and each process's share of them."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops.training.data import NO_LABEL, Examples
from tests.training.data.helpers import assert_batches_equal, concat_batches, numbered_examples

seeds = st.integers(0, 2**64 - 1)


@given(count=st.integers(1, 200), batch_size=st.integers(8, 300), seed=seeds)
def test_each_epoch_holds_every_example_once(count, batch_size, seed):
    split = numbered_examples(count)
    images, labels = concat_batches(
        split.batches(batch_size, seed=seed), 3 * count // batch_size + 1
    )
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(images, split.images[labels], strict=True)
    for epoch in labels[: 3 * count].reshape(3, count):
        assert sorted(epoch) == list(range(count))


@given(start=st.integers(0, 9), bounds=st.lists(st.integers(0, 12), max_size=3), seed=seeds)
def test_resumed_shares_concatenate_to_the_full_batch(start, bounds, seed):
    split, options = numbered_examples(17), {"seed": seed, "augment": ("flip", "shift")}
    full = next(itertools.islice(split.batches(12, **options), start, None))
    rows = itertools.starmap(slice, itertools.pairwise([0, *sorted(bounds), 12]))
    shares = [next(split.batches(12, start=start, rows=share, **options)) for share in rows]
    assert_batches_equal(map(np.concatenate, zip(*shares, strict=True)), full)


def test_a_late_start_reads_only_its_own_rows():
    read = []

    class Recording(Examples):
        def take(self, indices):
            read.extend(indices)
            return super().take(indices)

    split = Recording(numbered_examples(40).images, np.arange(40))
    _, labels = next(split.batches(8, seed=0, start=10**15, rows=slice(2, 5)))
    assert read == list(labels)
    assert len(read) == 3


@given(count=st.integers(1, 40), half=st.integers(1, 25))
def test_evaluation_counts_every_example_once(count, half):
    split = numbered_examples(count)
    images, labels = concat_batches(split.each_once(2 * half))
    assert list(labels) == [*range(count)] + [NO_LABEL] * (-count % (2 * half))
    np.testing.assert_array_equal(images[:count], split.images)
    _, second_halves = concat_batches(split.each_once(2 * half, slice(half, None)))
    np.testing.assert_array_equal(second_halves, labels.reshape(-1, 2, half)[:, 1].ravel())
    assert list(split.labels) == list(range(count))
