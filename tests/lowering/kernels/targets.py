"""Other machines' kernels. LLVM splits a vector that is wider than this machine's registers."""

from hypothesis import strategies as st

from flax_xla_ops._lowering.codegen.target import override_target

WIDTHS = {
    "neon": {"vector_bytes": 16, "registers": 32},
    "avx2": {"vector_bytes": 32, "registers": 16},
    "avx512": {"vector_bytes": 64, "registers": 32},
}

widths = st.sampled_from(list(WIDTHS))


def generate_for(width, **fields):
    return override_target(checked=True, **WIDTHS[width], **fields)
