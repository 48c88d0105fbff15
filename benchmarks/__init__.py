"""Our layers against stock Flax. Run ``python -m benchmarks`` from the repository's root."""
