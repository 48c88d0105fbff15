"""The handler that XLA calls: its checks, its threads, and the structs that it relies on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest

from flax_xla_ops import ops
from flax_xla_ops._lowering import dispatch
from flax_xla_ops._lowering.codegen import ffi
from flax_xla_ops._lowering.codegen.target import override_target
from flax_xla_ops._lowering.kernels.call import Kernel
from tests.helpers import assert_close, normal


@dataclass(frozen=True)
class Mirror(Kernel):
    """Reverses an array in two stages, so the second reads what other tasks wrote."""

    name = "mirror"
    dtype = np.dtype("float32")

    size: int
    overrun: int = 0

    @property
    def results(self):
        return [jax.ShapeDtypeStruct((self.size,), self.dtype)]

    def generate(self, program, inputs, results):
        program.estimate(1e9)
        copy = program.allocate(self.size, shared=True)
        with program.stage(self.size) as (i,):
            copy[i] = inputs[0][i + self.overrun]
        with program.stage(self.size) as (i,):
            results[0][i] = copy[self.size - 1 - i]


def test_stages_run_in_order_however_many_threads_call():
    mirror, inputs = jax.jit(lambda x: Mirror(997)(x)[0]), normal(200, 997)

    def run(x):
        with override_target(cores=64):
            return np.asarray(mirror(x))

    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal(list(threads.map(run, inputs)), inputs[:, ::-1])


@pytest.mark.parametrize("overrun", [1, -1])
def test_a_checked_kernel_reports_an_access_outside_its_buffer(overrun):
    with override_target(checked=True), pytest.raises(Exception, match="outside its buffer"):
        jax.block_until_ready(jax.jit(lambda x: Mirror(5, overrun)(x))(normal(5)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("#define XLA_FFI_API_MAJOR 0", "#define XLA_FFI_API_MAJOR 1"),
        ("XLA_FFI_Args args;", "void* added; XLA_FFI_Args args;"),
    ],
)
def test_only_a_header_with_our_layout_is_accepted(old, new):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    assert ffi.matches_header(header)
    assert not ffi.matches_header(header.replace(old, new))


@pytest.mark.parametrize("missing", ["is_layout_known", "get_target"])
def test_an_unknown_layout_or_cpu_takes_the_portable_path(missing, monkeypatch):
    x = normal(2, 7, 5 + len(missing), 8)
    want = x.reshape(2, 7, -1, 8).max(1, keepdims=True)
    monkeypatch.setattr(dispatch, missing, lambda: None)
    step = jax.jit(lambda x: ops.max_pool(x, (7, 1)))
    assert "custom_call" not in step.lower(x).as_text()
    assert_close(step(x), want)
