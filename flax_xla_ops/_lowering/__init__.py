"""How ops are computed. What they mean is in ``ops``."""
