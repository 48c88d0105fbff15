"""``spmd`` across two real processes on loopback. Run as a module, this file is one of them."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from tests.helpers import assert_close, normal


class Model(nnx.Module):
    """Uses every kind of collective, on a batch that splits unevenly."""

    def __init__(self, rngs):
        self.norm = nnx.PerShard(nnx.BatchNorm(4, momentum=0.5, rngs=rngs), P("d"), P("d"))
        self.up = nnx.ColumnParallelLinear(4, 8, "d", rngs=rngs)
        self.down = nnx.RowParallelLinear(8, 4, "d", rngs=rngs)
        self.stages = nnx.Param(rngs.normal((2, 4, 4)))

    def __call__(self, x):
        x = self.down(nnx.gelu(self.up(self.norm(x))))
        x = spmd.pipeline(
            lambda w, h: jnp.tanh(h @ w), self.stages[...], x, axis_name="d", microbatches=3
        )
        xs = spmd.full_to_shard(x, P(("d", "e")), pad="edge")
        xs = spmd.halo_exchange(xs, ("d", "e"), (1, 0))[:-1] * xs
        xs = xs - spmd.all_reduce(spmd.all_gather(xs, ("d", "e")).max(), "d", "max")
        return spmd.shard_to_full(xs, P(("d", "e")))


@jax.jit
def step(x):
    def loss(model):
        y = model(x)
        return jnp.sin(y).sum(), (y, model.norm.module.mean[...])

    grads, rest = nnx.grad(loss, has_aux=True)(Model(nnx.Rngs(0)))
    return spmd.shard(jax.tree.leaves((grads, rest)), P())


def run_worker(process, port, out):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    with jax.set_mesh(spmd.make_mesh(d=2, e=2)):
        results = step(normal(9, 4))
        Path(out, f"{process}.mlir").write_text(step.lower(normal(9, 4)).as_text())
        ids = spmd.shard(spmd.shard_to_full(spmd.replica_id()[None], P(("d", "e"))), P())
    np.savez(Path(out, process), *jax.device_get([ids, *results]))


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-m", "tests.spmd.test_processes"]
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, i, port, tmp_path], cwd=root) for i in "01"]
    try:
        want = [jnp.arange(4), *step(normal(9, 4))]
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    # Programs that differ, if only in order, can deadlock.
    assert (tmp_path / "0.mlir").read_text() == (tmp_path / "1.mlir").read_text()
    for process in "01":
        assert_close(list(np.load(tmp_path / f"{process}.npz").values()), want, 1e-4)


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
