"""How much is kept for testing when the data has no test split of its own."""

_ONE_IN = 10
# More than these would slow each evaluation and hardly sharpen it.
MOST_TEST_IMAGES = 10_000
MOST_TEST_TOKENS = 250_000


def held_out(count: int, most: int) -> int:
    """A tenth of ``count``, up to ``most``. At least one, if that leaves one to train on."""
    return max(1, min(count // _ONE_IN, most)) if count > 1 else 0
