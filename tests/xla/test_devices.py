"""TensorFlow's ops for several devices."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import flax_xla_ops as xla
from flax_xla_ops import spmd
from flax_xla_ops.spmd import full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic
from tests.meshes import assert_same_as_plain, each_kind, each_mesh, on

ALL = ("d", "e")
MANUAL, MAXIMAL = b"\x08\x04", bytes.fromhex("08011a0101220102")


def field(number, values):
    return bytes([number << 3 | 2, len(values), *values])


def tiled(grid, last=b""):
    """An OpSharding's bytes, written here so that the parser is not its own witness."""
    return b"\x08\x03" + field(3, np.shape(grid)) + field(4, np.ravel(grid)) + last


def iota(tiles, dims, order):
    return b"\x08\x03" + field(3, tiles) + field(9, dims) + field(10, order)


REPLICAS = b"\x30\x01"
GRID = np.arange(8).reshape(4, 2)
# Each sharding for the mesh d=4, e=2, and the devices that hold each tile.
SHARDINGS = {
    "tiled": (tiled(GRID), GRID),
    "transposed": (tiled(GRID.T), GRID.T),
    "iota": (iota([2, 4], [4, 2], [1, 0]), GRID.T),
    "two axes on one dimension": (tiled(GRID.T.reshape(8, 1)), GRID.T.reshape(8, 1)),
    "partly replicated": (tiled(GRID[None], REPLICAS), GRID[None]),
    "replicated subgroup": (tiled(GRID.T[:, None], field(8, [0])), GRID.T[:, None]),
    "replicated": (b"", GRID[None, None]),
    "maximal": (MAXIMAL, GRID[None, None]),
    "spec": (P("e", "d"), GRID.T),
}
OFF_THE_AXES = {
    "reversed": (tiled(GRID[::-1]), GRID[::-1]),
    "halves of an axis": (tiled(GRID.reshape(2, 2, 2), REPLICAS), GRID.reshape(2, 2, 2)),
}


def tile_of(device, holders, x):
    tiles = holders.shape[:2]
    i, j = np.argwhere(holders == device)[0][:2]
    padded = np.pad(x, [(0, -size % count) for size, count in zip(x.shape, tiles, strict=True)])
    return np.split(np.split(padded, tiles[0])[i], tiles[1], 1)[j]


def each_device(xs):
    """The local arrays, stacked in the mesh's order."""
    return shard_to_full(xs[None], P(ALL), (jax.sharding.get_abstract_mesh().size, *xs.shape))


@each_kind
@pytest.mark.parametrize("name", SHARDINGS)
def test_sharding_puts_each_tile_on_its_device(kind, name):
    sharding, holders = SHARDINGS[name]
    x = normal(8, 4)
    with mesh_of(kind, d=4, e=2):
        y = jax.jit(lambda x: xla.XlaSharding(input=x, sharding=sharding))(x)
        devices = list(jax.sharding.get_mesh().devices.flat)
    for shard in y.addressable_shards:
        np.testing.assert_array_equal(shard.data, tile_of(devices.index(shard.device), holders, x))


@each_kind
def test_sharding_leaves_manual_and_unspecified_layouts(kind):
    with mesh_of(kind, d=4, e=2):
        x = jax.device_put(normal(8, 4), P(None, "e"))
        rows = tiled(GRID[:, None], REPLICAS)
        for y, local in [
            (xla.xla_sharding(x, rows, [1]), (2, 2)),
            (xla.xla_sharding(x, MANUAL), (8, 2)),
            (xla.xla_sharding(x, OFF_THE_AXES["reversed"][0]), (2, 2)),
        ]:
            assert y.addressable_shards[0].data.shape == local
        assert xla.xla_sharding(full_to_shard(x, P("d")), MANUAL).shape == (2, 4)


@each_kind
@pytest.mark.parametrize("name", SHARDINGS | OFF_THE_AXES)
def test_conversions_pad_with_zeros_and_trim_again(kind, name):
    sharding, holders = (SHARDINGS | OFF_THE_AXES)[name]
    x = normal(5, 7)

    def squared(x):
        xs = xla.xla_spmd_full_to_shard_shape(x, sharding)
        return xla.xla_spmd_shard_to_full_shape(xs * xs, sharding, [5, 7])

    assert_same_as_plain((kind, 4, 2), squared, jnp.square, x)
    with mesh_of(kind, d=4, e=2):
        held = jax.jit(lambda x: each_device(xla.xla_spmd_full_to_shard_shape(x, sharding)))(x)
    np.testing.assert_array_equal(held, [tile_of(device, holders, x) for device in range(8)])


@each_kind
def test_one_dimension_at_a_time(kind):
    rest = tiled(GRID.T[None], field(8, [4]))  # columns, within manual rows

    def doubled(x):
        rows = xla.xla_spmd_full_to_shard_shape(x, tiled(GRID), dim=0)
        tiles = xla.xla_spmd_full_to_shard_shape(rows, rest, dim=1)
        assert (rows.shape, tiles.shape) == ((2, 7), (2, 4))
        rows = xla.xla_spmd_shard_to_full_shape(2 * tiles, rest, [2, 7], dim=1)
        return xla.xla_spmd_shard_to_full_shape(rows, tiled(GRID), [5, 7], dim=0)

    assert_same_as_plain((kind, 4, 2), doubled, lambda x: 2 * x, normal(5, 7))


@each_mesh
def test_tensorflow_code_ports_line_by_line(mesh):
    rows, columns = (1, 1) if mesh is None else mesh[1:]
    grid = np.arange(rows * columns).reshape(rows, columns)

    def ported(x, w):
        xs = xla.xla_spmd_full_to_shard_shape(xla.xla_sharding(x, b""), tiled(grid))
        ws = xla.xla_spmd_full_to_shard_shape(w, tiled(grid.T[:, None], REPLICAS))
        ys = xla.XlaAllReduce(
            input=xla.xla_einsum(xs, ws, "ab,bc->ac"),
            group_assignment=grid,
            reduce_op="Add",
            mode="CrossReplica",
        )
        ys = xla.xla_pad(xla.xla_sort(ys), 1.0, pads, [0, 0], [0, 0])
        return xla.xla_spmd_shard_to_full_shape(ys, tiled(grid[:, None], REPLICAS), [17, 4])

    def plain(x, w):
        return jnp.pad(jnp.sort(x @ w), [(0, 0), (1, 0)], constant_values=1)

    pads = jnp.array([0, 1])
    assert_same_as_plain(mesh, ported, plain, normal(17, 5), normal(5, 3))


def test_control_flow_that_differs_by_device():
    def sharded(x):
        xs, ids = full_to_shard(x, P(ALL)), xla.xla_replica_id()
        count, ys, total = xla.xla_while(
            [0, xs, jnp.zeros(1)], lambda n, y, t: y[0] < 10, lambda n, y, t: (n + 1, y * y, t + y)
        )
        (ys,) = xla.xla_if(ids < 2, [ys], jnp.negative, lambda y: jnp.ones(1), ["float32"])
        return shard_to_full(ys + total + count, P(ALL))

    def plain(x):
        a, b, c, _ = x
        return jnp.stack([-(a**4) + a + a**2 + 2, -(b**2) + b + 1, 2 + c, 1.0])

    assert_same_as_plain(("auto", 4, 1), sharded, plain, np.float32([2, 4, 5, 11]))


@pytest.mark.parametrize("differs", [True, False])
def test_a_replicated_value_in_one_devices_branch(differs):
    """Under lax.cond, its gradient would hang."""

    def local(x, w):
        first = xla.xla_replica_id() == 0 if differs else True
        return xla.xla_if(first, [x], lambda x: x * w, lambda x: jnp.ones(1), ["float32"])[0]

    def sharded(x, w):
        return shard_to_full(per_shard(local)(full_to_shard(x, P(ALL)), w), P(ALL))

    def plain(x, w):
        return jnp.where((np.arange(4) == 0) | (not differs), x * w, 1)

    assert_same_as_plain(("auto", 4, 1), sharded, plain, normal(4), normal(1))


def test_bounded_shards():
    with mesh_of(d=4, e=1):
        xs = full_to_shard(jnp.ones(16), P("d"))
        leading = xla.xla_set_dynamic_dimension_size(xs, 0, xla.xla_replica_id())
        np.testing.assert_array_equal(
            each_device(xla.xla_reduce(leading, 0, [0], jnp.add)), range(4)
        )


REDUCTIONS = {"Add": jnp.sum, "Mean": jnp.mean, "Max": jnp.max, "Min": jnp.min, "Mul": jnp.prod}
GROUPS = {
    "all": GRID.reshape(1, 8),
    "an axis": GRID.T,
    "an axis, reordered": GRID[:, ::-1],
    "two axes, transposed": GRID.T.reshape(1, 8),
    "off the axes": np.array([[0, 7, 2, 3], [4, 1, 6, 5]]),
    "each alone": GRID.reshape(8, 1),
}


@pytest.mark.parametrize("name", GROUPS)
def test_reductions_over_groups(name):
    groups = GROUPS[name]
    group, rank = np.unravel_index(np.argsort(groups, axis=None), groups.shape)

    def sharded(x):
        xs, results = full_to_shard(x, P(ALL))[0], []
        for op in REDUCTIONS:
            results.append(xla.xla_all_reduce(xs, groups, op, "CrossReplicaAndPartition"))
            results.append(xla.xla_reduce_scatter(xs, groups, 0, op))
        return jnp.concatenate(list(map(each_device, results)), 1)

    def plain(x):
        wholes = [reduce(x[groups], 1)[group] for reduce in REDUCTIONS.values()]
        parts = [y.reshape(8, groups.shape[1], -1)[np.arange(8), rank] for y in wholes]
        return jnp.concatenate([y for pair in zip(wholes, parts, strict=True) for y in pair], 1)

    assert_same_as_plain(("explicit", 4, 2), sharded, plain, normal(8, 8))


def test_groups_along_an_axis_use_one_collective():
    def run(reduce, x):
        return each_device(reduce(full_to_shard(x, P(ALL))))

    with mesh_of(d=4, e=2):
        x = jax.device_put(normal(8, 16), P(ALL))
        summed = partial(run, lambda xs: xla.xla_all_reduce(xs, GRID.T, "Max", "CrossReplica"))
        scattered = partial(run, lambda xs: xla.xla_reduce_scatter(xs, GRID.T, 1, "Add"))
        assert traffic(summed, x) == {"all-reduce": 64}
        assert traffic(scattered, x) == {"reduce-scatter": 16}


def test_a_mean_of_integers_rounds_toward_zero():
    with mesh_of():
        xs = full_to_shard(jnp.array([1, 2, -1, -2]), P("d"))
        means = xla.xla_all_reduce(xs, [[0, 1], [2, 3]], "Mean", "CrossReplica")
        assert_close(shard_to_full(means, P("d")), jnp.array([1, 1, -1, -1]))


def test_with_no_mesh():
    x = jnp.arange(4)
    assert_close(xla.xla_reduce_scatter(x, [[0, 1]], 0, "Mean"), x)
    assert_close(xla.XlaReplicaId(), jnp.int32(0))
    with spmd.route("x", "d", [(0, 1)]):
        xla.xla_send(x, "x")
        assert_close(xla.xla_recv("int32", "x", [4]), x)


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


@pytest.mark.parametrize("f", [receive_from_nobody, jax.jit(jax.grad(receive_from_nobody))])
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


def routed(f, x, pairs=((0, 1),), axis_name="d"):
    with spmd.route("x", axis_name, pairs):
        return per_shard(f)(full_to_shard(x, P("d")))


def to_shard(x, sharding=SHARDINGS["tiled"][0], **options):
    return xla.xla_spmd_full_to_shard_shape(x, sharding, **options)


MISTAKES = {
    "'x' has no sender": lambda x: routed(lambda a: xla.xla_recv("float32", "x", a.shape), x),
    "no sender in per-shard code": lambda x: routed(receive_from_nobody, x),
    "never received": lambda x: routed(lambda a: xla.xla_send(a, "x"), x),
    "only 4 devices": lambda x: routed(lambda a: xla.xla_send(a, "x"), x, [(0, 4)]),
    "a target twice": lambda x: routed(jnp.sin, x, [(0, 1), (2, 1)]),
    r"pairs is \[0, 1\]": lambda x: routed(jnp.sin, x, [0, 1]),
    "no axis 'z'": lambda x: routed(jnp.sin, x, axis_name="z"),
    "tensor_name is 3": lambda x: xla.xla_send(x, 3),
    "still differs along mesh axis 'e'": lambda x: xla.xla_spmd_shard_to_full_shape(
        to_shard(x), tiled(GRID[:, None], REPLICAS), [4, 2]
    ),
    "full_shape is": lambda x: xla.xla_spmd_shard_to_full_shape(to_shard(x), tiled(GRID), [9, 4]),
    "but the mesh has 8": lambda x: to_shard(x, tiled(GRID[:2])),
    "tiles 1 dimensions, but the array has rank 2": lambda x: to_shard(x, tiled(GRID.ravel())),
    "do not fill": lambda x: to_shard(x, iota([4, 2], [3, 2], [1, 0])),
    "has type 2": lambda x: to_shard(x, b"\x08\x02"),
    "dim is 2": lambda x: to_shard(x, dim=2),
    "unspecified_dims is": lambda x: xla.xla_sharding(x, b"", [2]),
    "cannot cut": lambda x: xla.xla_sharding(x, OFF_THE_AXES["halves of an axis"][0]),
    "uneven": lambda x: xla.xla_sharding(x[:3], tiled(GRID)),
    "List each of 0 to 7": lambda x: xla.xla_all_reduce(
        to_shard(x), [[0, 1]], "Add", "CrossReplica"
    ),
    "not per-shard code": lambda x: xla.xla_all_reduce(x, GRID, "Add", "CrossReplica"),
    "groups of 4": lambda x: xla.xla_reduce_scatter(to_shard(x), GRID.T, 1, "Add"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_under_grad(message):
    with mesh_of(d=4, e=2), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(MISTAKES[message]))(jnp.ones((4, 4)))
