"""Sends and receives, between devices and through the host mailbox."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd, xla
from flax_xla_ops.spmd import full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal
from tests.meshes import assert_same_as_plain, each_kind, on
from tests.xla.devices import assert_raises_under_grad


@each_kind
@pytest.mark.parametrize("where", ["inside", "around", "on shards"])
def test_a_route_is_a_differentiable_transfer(kind, where):
    route = partial(spmd.route, "x", ("e", "d"), [(0, 1), (1, 3), (3, 0)])

    def exchange(x):
        xla.xla_send(x, "x")
        xla.xla_send(2 * x, "x")
        return xla.xla_recv("float32", "x", x.shape) - xla.xla_recv("float32", "x", x.shape) ** 2

    def sharded(x):
        xs = full_to_shard(x, P(("e", "d")))
        if where == "inside":
            return shard_to_full(per_shard(route()(exchange))(xs), P(("e", "d")))
        with route():
            ys = (per_shard(exchange) if where == "around" else exchange)(xs)
        return shard_to_full(ys, P(("e", "d")))

    def plain(x):
        arrived = jnp.stack([x[3], x[0], 0 * x[0], x[1]])
        return arrived - 4 * arrived**2

    assert_same_as_plain((kind, 2, 2), sharded, plain, normal(4, 3))


@pytest.mark.parametrize("mesh", [None, ("auto", 4, 1), ("explicit", 2, 2)], ids=str)
def test_the_mailbox_is_first_in_first_out(mesh):
    @jax.jit
    @jax.grad
    def produce(x):
        xla.xla_send(spmd.shard(x, P("d")), "rows")
        xla.xla_send(x + 1, "rows")
        return x.sum()

    consume = jax.jit(lambda: xla.XlaRecv(dtype="float32", tensor_name="rows", shape=[4]))
    x = np.arange(4, dtype="float32")
    with on(mesh):
        produce(x), produce(x + 2)
        np.testing.assert_array_equal([consume() for _ in range(4)], x + x[:, None])


def test_each_device_has_its_own_mailbox():
    with mesh_of():
        xla.xla_send(full_to_shard(jnp.arange(8), P("d")), "parts")
        parts = jax.jit(per_shard(lambda: xla.xla_recv("int32", "parts", [2])))()
        np.testing.assert_array_equal(shard_to_full(parts, P("d")), range(8))


def test_a_running_computation_talks_with_python():
    @jax.jit
    def ask(x):
        xla.xla_send_to_host(x, "question")
        return x + xla.xla_recv_from_host("float32", [2], "answer")

    def answer():
        question = np.asarray(xla.xla_recv_from_host("float32", [2], "question"))
        xla.xla_send_to_host(10 * question, "answer")

    thread = threading.Thread(target=answer)
    thread.start()
    np.testing.assert_array_equal(ask(jnp.array([1.0, 2.0])), [11, 22])
    thread.join()


def receive_from_nobody(x):
    return x * xla.xla_recv("float32", "nobody", [])


def assert_times_out(f):
    errors = (TimeoutError, jax.errors.JaxRuntimeError)
    with spmd.receive_timeout(0.05), pytest.raises(errors, match=r"'nobody'.*no sender"):
        jax.block_until_ready(f(jnp.float32(1)))


@pytest.mark.parametrize(
    "f", [receive_from_nobody, jax.jit(jax.grad(receive_from_nobody))], ids=["eager", "jit of grad"]
)
def test_a_receive_with_no_sender_times_out(f):
    assert_times_out(f)
    xla.xla_send(1.0, "later")
    assert jax.jit(lambda: xla.xla_recv("float32", "later", []))() == 1


def test_every_device_times_out_together():
    def on_a_mesh():
        with mesh_of():
            spread = jax.device_put(np.ones(4), P("d"))
            assert_times_out(jax.jit(jax.grad(lambda x: (receive_from_nobody(x) * spread).sum())))

    # After this failure, JAX fails the thread's later ordered callbacks too.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(on_a_mesh).result()


def test_a_receive_of_the_wrong_type_loses_nothing():
    xla.xla_send(jnp.ones(2), "kept")
    with pytest.raises(ValueError, match=r"sent as float32\[2\], but is received as int32\[2\]"):
        xla.xla_recv("int32", "kept", [2])
    assert_close(xla.xla_recv("float32", "kept", [2]), jnp.ones(2))


def run_under_route(f, x, pairs=((0, 1),), axis_name="d"):
    with spmd.route("x", axis_name, pairs):
        return per_shard(f)(full_to_shard(x, P("d")))


MISTAKES = {
    "'x' has no sender": lambda x: run_under_route(
        lambda a: xla.xla_recv("float32", "x", a.shape), x
    ),
    "no sender in per-shard code": lambda x: run_under_route(receive_from_nobody, x),
    "never received": lambda x: run_under_route(lambda a: xla.xla_send(a, "x"), x),
    "only 4 devices": lambda x: run_under_route(lambda a: xla.xla_send(a, "x"), x, [(0, 4)]),
    "a target twice": lambda x: run_under_route(jnp.sin, x, [(0, 1), (2, 1)]),
    r"pairs is \[0, 1\]": lambda x: run_under_route(jnp.sin, x, [0, 1]),
    "no axis 'z'": lambda x: run_under_route(jnp.sin, x, axis_name="z"),
    "tensor_name is 3": lambda x: xla.xla_send(x, 3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_under_grad(message):
    assert_raises_under_grad(MISTAKES[message], message)
