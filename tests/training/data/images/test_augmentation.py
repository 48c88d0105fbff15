"""Random flips and shifts."""

import numpy as np
import pytest

from flax_xla_ops.training.data import Examples


@pytest.mark.parametrize("augment", [["flip"], ["shift"], ["flip", "shift"]], ids=" ".join)
def test_every_flip_and_shift_occurs_and_moves_the_mask_too(augment):
    image = np.random.default_rng(0).integers(256, size=(6, 28, 3), dtype=np.uint8)
    down, across = (1, 2) if "shift" in augment else (0, 0)
    moves = set()
    for direction in (1, -1) if "flip" in augment else (1,):
        padded = np.pad(image[:, ::direction], [(down, down), (across, across), (0, 0)], "edge")
        for y, x in np.ndindex(2 * down + 1, 2 * across + 1):
            moves.add(padded[y : y + 6, x : x + 28].tobytes())
    split = Examples(image[None], image[None, :, :, 0])
    images, masks = next(split.batches(500, seed=0, augment=augment))
    assert {moved.tobytes() for moved in images} == moves
    np.testing.assert_array_equal(masks, images[..., 0].astype(np.int32), strict=True)
