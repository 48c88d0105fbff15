"""Machine code for other CPUs, the names of kernels, and programs that leave the process."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from flax_xla_ops import ops
from flax_xla_ops._lowering.codegen import runtime
from flax_xla_ops._lowering.codegen.compiler import compile_source
from flax_xla_ops._lowering.codegen.target import get_target, override_target
from flax_xla_ops._lowering.kernels import call
from tests.helpers import assert_close, normal
from tests.ops.conv.cases import NHWC, describe

# Each with the number that ELF gives its architecture.
MACHINES = {
    "aarch64": (("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32), 183),
    "avx512": (("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32), 62),
}


def network(x, dense, depthwise):
    x = ops.conv_general_dilated(x, dense, (1, 1), "SAME", None, None, NHWC)
    x = jax.nn.relu(ops.batch_norm(x)[0])
    x = ops.conv_general_dilated(x, depthwise, (2, 2), "SAME", None, None, NHWC, 32)
    return (ops.max_pool(x, (2, 2), (2, 2)).astype("float32") ** 2).mean()


STEP = jax.value_and_grad(network, (0, 1, 2))
OPERANDS = normal(4, 24, 24, 32), normal(3, 3, 32, 32), normal(3, 3, 1, 32)


@pytest.mark.slow(except_for=["aarch64-float32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("machine", MACHINES)
def test_kernels_compile_for_other_machines(machine, dtype, monkeypatch):
    fields, number = MACHINES[machine]
    names, objects = ("triple", "cpu", "features", "vector_bytes", "registers"), {}

    def compile_only(name, program, inputs):
        handler = runtime.write_handler(name, inputs, 1, 1, program.tasks)
        objects[name] = compile_source(program.write_source() + handler, program.target)
        return name

    monkeypatch.setattr(call, "register_program", compile_only)
    with override_target(**dict(zip(names, fields, strict=True))):
        jax.jit(STEP).lower(*(x.astype(dtype) for x in OPERANDS))
        objects["runtime"] = compile_source(runtime.write_runtime(), get_target())
    assert {"winograd_conv", "conv", "conv_kernel_gradient", "channel_sums", "pool"} <= {*objects}
    assert {int.from_bytes(code[18:20], "little") for code in objects.values()} == {number}


def test_a_kernels_name_covers_the_cpu():
    def lower(**fields):
        with override_target(**fields):
            return jax.jit(lambda x: ops.max_pool(x, (2, 2))).lower(OPERANDS[0]).as_text()

    assert lower() == lower() != lower(features=f"{get_target().features},-prfchw")


def test_an_exported_program_runs_without_the_library(tmp_path):
    exported = jax.export.export(jax.jit(STEP))(*map(describe, OPERANDS))
    (tmp_path / "step").write_bytes(exported.serialize())
    np.savez(tmp_path / "operands.npz", *OPERANDS)
    code = """
import sys, pathlib, jax, numpy as np
step = jax.export.deserialize(bytearray(pathlib.Path("step").read_bytes()))
np.savez("results.npz", *jax.tree.leaves(step.call(*np.load("operands.npz").values())))
assert not {"flax_xla_ops", "llvmlite"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    results = list(np.load(tmp_path / "results.npz").values())
    assert_close(results, jax.tree.leaves(jax.jit(STEP)(*OPERANDS)), 1e-4)
