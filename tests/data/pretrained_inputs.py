"""The inputs and weights that both PyTorch and our models are given. This needs only NumPy."""

import zlib
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_name("pretrained.npz")
LOGIT_STRIDE = 25
"""The recording keeps only the logits of the token ids that are multiples of this."""


def make_images(size):
    """Returns two images of coloured waves, with values from -1 to 1."""
    example, row, column, channel = np.ogrid[:2, :size, :size, :3]
    waves = np.sin(row / (3 + channel) + example) * np.cos(column / (5 + 4 * example) + channel)
    return waves.astype("float32")


def seeded_tensor(name, shape):
    """Returns weights seeded by ``name``, scaled to keep a deep network's activations near one."""
    # NumPy promises that this generator's stream never changes.
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        noise *= np.sqrt(3 / np.prod(shape[1:]))
    else:
        noise = noise / 4 + name.endswith(("weight", "running_var"))
    return noise.astype("float32")
