"""The machinery for extending JAX that every op shares. It depends on no other subpackage.

- Defining ops: ``primitives`` (derivative and batching rules), ``jaxprs`` (rewriting traced
  programs) and ``scalar_function`` (users' reducers and comparators).
- Sharding: ``specs`` (``PartitionSpec``), ``meshes`` (Auto and Explicit axes), ``manual_axes``
  (inside ``shard_map``) and ``microbatches``.
- Static values: ``arguments`` (validation), ``shapes``, ``windows`` and ``dtypes``.
- Upgrades: ``compat`` (version tests, and undocumented details of JAX, Flax and Keras).
- Reports: ``source_paths`` (finding the user's line) and ``tables``.
- Python helpers: ``pytrees``, ``flat_call``, ``signatures``, ``types`` and ``allocator``.
"""
