"""How much data to hold out for testing, when a source has no test split."""

# More would slow each evaluation, and make it hardly more precise.
MAX_TEST_IMAGES = 10_000
MAX_TEST_TOKENS = 250_000


def holdout_size(count: int, limit: int) -> int:
    """Returns a tenth of ``count``: at most ``limit``, and at least 1 if any is left to train."""
    return max(1, min(count // 10, limit)) if count > 1 else 0
