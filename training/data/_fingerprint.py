"""Short digests that identify data and settings. Runs store them, so they must never change."""

import hashlib

import numpy as np


def fingerprint_of(*parts: object) -> str:
    """Hashes arrays and bytes by their contents, and anything else by its ``repr``."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        elif not isinstance(part, bytes):
            part = ascii(part).encode()
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]
