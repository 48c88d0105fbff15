"""Short digests that tell one set of examples from another."""

import hashlib

import numpy as np


def digest(*parts: object) -> str:
    """Arrays and bytes count by their contents, and anything else by its ``repr``."""
    whole = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        elif not isinstance(part, bytes):
            part = ascii(part).encode()
        whole.update(hashlib.sha256(part).digest())
    return whole.hexdigest()[:16]
