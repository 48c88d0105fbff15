"""``assert_matches_one_device`` passes correct code and catches incorrect code."""

import re

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import nnx
from flax_xla_ops.spmd import assert_matches_one_device, full_to_shard, report
from tests.helpers import mesh_of, normal
from tests.meshes import each_kind
from tests.spmd.helpers import (
    list_collectives,
    shard_map_rows,
    sharded_normal,
)


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_correct_code_matches(kind):
    def matmul(x, w, *, key, name):
        y = shard_map_rows(lambda x, w: lax.psum(x @ w, "e"), (P("d", "e"), P("e")))(x, w)
        return {name: y, "z": y * 1j, "best": y.argmax(1), "key": jax.random.fold_in(key, 1)}, name

    with mesh_of(kind, d=2, e=2):
        x, w = jax.device_put(normal(4, 6), P("d", "e")), jax.device_put(normal(6, 3), P("e"))
        assert_matches_one_device(matmul, x, w, key=jax.random.key(0), name="y")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_that_cancels_to_zero_matches(dtype):
    options = {"dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
    with mesh_of():
        model = nnx.Sequential(flax.nnx.Linear(5, 3, **options), flax.nnx.BatchNorm(3, **options))
        step = nnx.jit(lambda model, x: model(x), donate_argnums=1)
        assert_matches_one_device(step, model, x := sharded_normal(64, 5))
    assert not x.is_deleted()
    assert not np.any(model.layers[1].mean.get_value())


def test_catches_the_gradient_of_stock_max_pool():
    def pool(library):
        return lambda x: library.max_pool(x, (3,), (1,), "SAME")

    with mesh_of():
        x = jax.device_put(np.arange(8, dtype="float32").reshape(1, 8, 1), P(None, "d"))
    assert_matches_one_device(pool(nnx), x)  # on the argument's mesh
    with pytest.raises(
        AssertionError, match=r"disagree.\n  gradient with respect to args\[0\] differs"
    ):
        assert_matches_one_device(pool(flax.nnx), x)


def test_catches_statistics_per_shard():
    def update(layer, x):
        def local(layer, x):
            layer = flax.nnx.clone(layer)
            layer(x)
            return lax.pmean(layer.var[...], "d")

        layer.var[...] = shard_map_rows(local, (P(), P("d")), P())(layer, x)

    with mesh_of(), pytest.raises(AssertionError, match=r"state args\[0\].var.* 3 of 3 values"):
        assert_matches_one_device(
            update, flax.nnx.BatchNorm(3, rngs=nnx.Rngs(0)), sharded_normal(8, 3)
        )


def test_catches_a_bias_before_the_sum_even_at_zero():
    def layer(x, b):
        return shard_map_rows(lambda x, b: lax.psum(x.sum(0) + b, "d"), (P("d"), P()), P())(x, b)

    with (
        mesh_of(),
        pytest.raises(AssertionError, match=r"disagree.\n  gradient with respect to kwargs\['b'\]"),
    ):
        assert_matches_one_device(layer, sharded_normal(8, 3), b=np.zeros(3, "float32"))


def extra_devices():
    """Returns 3 on the mesh and 0 on one device."""
    return jax.sharding.get_abstract_mesh().size - 1


def diverge_replicas(x):
    return shard_map_rows(lambda x: x + lax.axis_index("d"), P(), P(), check_vma=False)(x)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x * (1 + 3e-5 * extra_devices()), "float32", "output differs"),
        (lambda x: x * (1 + 0.03 * extra_devices()), "bfloat16", "output differs"),
        (
            lambda x: (x.astype("bfloat16"), x + 1e-4 * extra_devices()),
            "float32",
            r"output\[1\] differs",
        ),
        (
            lambda x: x + jnp.where(x == 5, extra_devices(), 0),
            "int32",
            r"1 of 8 .* by 3 at \(5,\): 8 on",
        ),
        (lambda x: x * (np.nan if extra_devices() else 1), "float32", "nan on the mesh"),
        (lambda x: x * (1 if extra_devices() else np.inf), "float32", "differs in 8 of 8"),
        (lambda x: jax.random.key(extra_devices()), "int32", "output differs in 1 of 2"),
        (
            lambda x: x[extra_devices() :],
            "int32",
            r"shape \(5,\) on the mesh, but int32 of shape \(8,\)",
        ),
        (lambda x: x * 1.0 if extra_devices() else x, "int32", "output is float32"),
        (lambda x: [x] if extra_devices() else (x,), "int32", "structure of the output"),
        (diverge_replicas, "int32", "replicas differ"),
    ],
    ids=[
        "float32",
        "bfloat16",
        "mixed precision",
        "one integer",
        "nan",
        "inf",
        "random key",
        "shape",
        "dtype",
        "structure",
        "replicas",
    ],
)
def test_catches_and_names_small_errors(function, dtype, message):
    with mesh_of(), pytest.raises(AssertionError, match=message):
        assert_matches_one_device(function, np.arange(8).astype(jnp.dtype(dtype)))


def raises_with_advice(advice):
    message = f"(?s)runs on the mesh, but not on one device.*{re.escape(advice)}.*The error was"
    return pytest.raises(ValueError, match=message)


def local_total(x):
    return lax.psum(x.sum(), "d")


@each_kind
def test_shard_map_must_be_called_inside_fn(kind):
    with mesh_of(kind):
        x, total = sharded_normal(8), shard_map_rows(local_total, out_specs=P())
        with raises_with_advice("Call jax.shard_map inside fn"):
            assert_matches_one_device(total, x)
        assert_matches_one_device(lambda x: shard_map_rows(local_total, out_specs=P())(x), x)
        # The failed check has left the user's function on its mesh.
        assert list_collectives(report(total, x)) == [("all-reduce", ("d",), 4, 1)]


@each_kind
def test_shard_map_must_not_be_given_the_mesh(kind):
    with mesh_of(kind):
        x, mesh = sharded_normal(8), jax.sharding.get_mesh()
        with raises_with_advice("without mesh="):
            assert_matches_one_device(lambda x: shard_map_rows(jnp.cumsum, mesh=mesh)(x), x)
        with pytest.raises(AssertionError, match="output differs"):
            assert_matches_one_device(lambda x: shard_map_rows(jnp.cumsum)(x), x)


@each_kind
def test_shardings_must_not_name_the_mesh(kind):
    with mesh_of(kind):
        x, sharding = sharded_normal(8), jax.NamedSharding(jax.sharding.get_mesh(), P("d"))
        with raises_with_advice("Write jax.P(...) in place of jax.NamedSharding"):
            assert_matches_one_device(jax.jit(jnp.sin, in_shardings=sharding), x)
        assert_matches_one_device(jax.jit(jnp.sin, in_shardings=P("d")), x)


@each_kind
def test_the_mesh_must_be_looked_up_inside_fn(kind):
    def sine(x, mesh):
        return shard_map_rows(jnp.sin, mesh=mesh)(x)

    with mesh_of(kind):
        x = sharded_normal(8)
        with raises_with_advice("call jax.sharding.get_abstract_mesh() inside it"):
            assert_matches_one_device(sine, x, jax.sharding.get_mesh())
        assert_matches_one_device(lambda x: sine(x, jax.sharding.get_abstract_mesh()), x)


def test_arrays_and_modules_on_explicit_axes_must_be_arguments():
    with mesh_of("explicit"):
        x, w = sharded_normal(8, 3), sharded_normal(8, 3, seed=1)
        model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        for closure in (lambda x: x * w), (lambda x: model(x)):
            with raises_with_advice("Pass the arrays and modules that fn closes over as arguments"):
                assert_matches_one_device(closure, x)
        assert_matches_one_device(lambda w, x: x * w, w, x)
        assert_matches_one_device(lambda model, x: model(x), model, x)


def test_fn_may_close_over_an_array_on_auto_axes():
    with mesh_of("auto"):
        w = sharded_normal(8, seed=1)
        assert_matches_one_device(lambda x: x * w, sharded_normal(8))


def test_tolerances_can_be_set():
    with mesh_of():
        assert_matches_one_device(
            lambda x: x * (1 + 1e-3 * extra_devices()), sharded_normal(8), rtol=1e-2
        )
        assert_matches_one_device(
            lambda x: x + 1e-3 * extra_devices(), sharded_normal(8), rtol=0, atol=1e-2
        )


def test_warns_of_what_it_cannot_compare():
    with pytest.warns(UserWarning, match="Nothing was compared"):
        assert_matches_one_device(jnp.sin, normal(8))

    def subtract_max(x):
        return shard_map_rows(lambda x: x - lax.pmax(x.max(), "d"))(x)

    with mesh_of(), pytest.warns(UserWarning, match="Gradients were not compared"):
        assert_matches_one_device(subtract_max, sharded_normal(8))


def test_refuses_what_cannot_run_on_one_device():
    with mesh_of():
        with pytest.raises(
            ValueError, match=r"(?s)runs on the mesh, but not on one device.*reshape"
        ):
            assert_matches_one_device(
                lambda x: shard_map_rows(lambda x: x.reshape(2))(x), sharded_normal(8)
            )
        with pytest.raises(TypeError, match="Pass and return full arrays"):
            assert_matches_one_device(jnp.negative, full_to_shard(sharded_normal(8), P("d")))
        with pytest.raises(TypeError, match="Pass and return full arrays"):
            assert_matches_one_device(lambda x: [full_to_shard(x, P("d"))], sharded_normal(8))
        with pytest.raises(TypeError, match="Pass real arrays"):
            assert_matches_one_device(jnp.sin, jax.ShapeDtypeStruct((8,), "float32"))
