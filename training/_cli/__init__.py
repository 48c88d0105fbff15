"""The ``flax-xla-ops`` command."""
