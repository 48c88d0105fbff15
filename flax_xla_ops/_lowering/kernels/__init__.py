"""CPU kernels that ``codegen`` generates, for operands that XLA need not partition.

Most tasks copy a tile of their input into the cache, padding it and applying any fused elementwise
work on the way. A register-blocked loop with no edge cases then runs over that copy.
"""
