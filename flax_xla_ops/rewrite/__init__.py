"""``accelerate``."""
