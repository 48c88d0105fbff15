"""The quality of the shuffles."""

import numpy as np

from tests.training.data.helpers import concat_batches, numbered_examples


def test_no_two_epochs_or_seeds_share_an_order():
    epochs = [
        concat_batches(numbered_examples(50).batches(50, seed=seed), 4)[1] for seed in range(4)
    ]
    assert len(np.unique(np.reshape(epochs, (16, 50)), axis=0)) == 16


def test_shuffles_are_uniform_and_separate_neighbours():
    count, epochs = 30, 3000
    orders = next(numbered_examples(count).batches(count * epochs, seed=0))[1].reshape(
        epochs, count
    )
    # Chi-squared per degree of freedom, of each example's position and of its successor.
    places = np.bincount((orders * count + np.arange(count)).ravel())
    pairs = np.bincount((orders[:, :-1] * count + orders[:, 1:]).ravel(), minlength=count**2)
    for seen in places, pairs[~np.eye(count, dtype=bool).ravel()]:
        assert seen.var() / seen.mean() < 1.2
