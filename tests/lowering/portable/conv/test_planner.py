"""What each of the portable planner's rules does to the compiled program."""

import re

import jax
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import ops
from tests.helpers import assert_close, compiled, mesh_of, normal, traffic, with_gradients
from tests.lowering.portable.conv.helpers import (
    compile_output,
    compile_portable,
    compile_step,
    conv_with,
    count_temporary_bytes,
    find_instructions,
)
from tests.ops.conv.cases import ALGORITHMS, layer


@pytest.mark.slow(except_for=["(0, None)"])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_depthwise_is_elementwise_even_under_vmap(in_axes):
    operands, geometry = ALGORITHMS["depthwise"].layer
    operands = [
        x if axis is None else np.stack([x, x]) for x, axis in zip(operands, in_axes, strict=True)
    ]
    program = compile_portable(jax.vmap(with_gradients(conv_with(geometry)), in_axes), *operands)
    assert not find_instructions(program, "convolution") + find_instructions(program, "dot")


@pytest.mark.parametrize("name", ["pointwise", "ragged blocks", "transposed 3-D"])
def test_matrix_products_replace_the_convolution(name):
    program = compile_output(ALGORITHMS[name].layer)
    assert find_instructions(program, "dot")
    assert not find_instructions(program, "convolution")


def test_a_dense_convolution_is_left_to_xla():
    assert len(find_instructions(compile_step(ALGORITHMS["dense"].layer), "convolution")) == 3


def test_long_windows_are_not_copied_out():
    case = (x, _), _ = layer((2, 2000, 32), (67,), 32, groups=2)
    assert count_temporary_bytes(compile_output(case)) < 8 * x.nbytes


@pytest.mark.parametrize("name", ["narrow groups", "pointwise groups"])
def test_narrow_groups_are_merged_to_fill_a_vector(name):
    dots = find_instructions(compile_output(ALGORITHMS[name].layer), "dot")
    assert any(re.search(r"= f32\[2,[\d,]*16\]", line) for line in dots)


@pytest.mark.slow(except_for=["16-P('d',)"])
@pytest.mark.parametrize("spec", [P("d"), P(None, "d"), P(None, None, None, "d")], ids=str)
@pytest.mark.parametrize("groups", [16, 6])
def test_a_nan_stays_in_its_group_on_a_mesh(groups, spec):
    (x, w), geometry = layer((4, 8, 8, 4 * groups), (3, 3), 4 * groups, groups=groups)
    x[0, 2, 2, 4], x[3, 4, 4, 17] = np.nan, np.inf
    step = jax.jit(with_gradients(lambda *a: conv_with(geometry)(*a) ** 2))
    with mesh_of():
        assert "merged" in ops.explain_conv(x, w, *geometry).output.algorithm
        y, gradients = step(jax.device_put(x, spec), w)
    assert_close(y, lax.conv_general_dilated(x, w, *geometry) ** 2)
    for gradient in gradients:  # lax's own kernel gradient spreads them to every group
        assert set(np.nonzero(~np.isfinite(gradient))[-1] // 4) == {1, 4}


def test_manual_shards_do_not_branch_around_collectives():
    (x, w), geometry = ALGORITHMS["narrow groups"].layer
    conv = jax.shard_map(
        conv_with(geometry), in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"}
    )
    with mesh_of(d=2, e=2):
        program = compiled(conv, jax.device_put(x, P("d", "e")), w)
    assert not find_instructions(program, "conditional")


def test_the_members_of_an_ensemble_exchange_nothing():
    _, geometry = layer((2, 6, 6, 4), (3, 3), 4)
    with mesh_of(d=2):
        xs, ws = jax.device_put((normal(8, 2, 6, 6, 4), normal(8, 3, 3, 4, 4)), P("d"))
        assert not traffic(jax.vmap(conv_with(geometry)), xs, ws)


def test_groups_that_straddle_devices_are_gathered_up_front():
    (x, w), geometry = layer((2, 8, 8, 96), (3, 3), 96, groups=6)
    with mesh_of():
        x, w = jax.device_put((x, w), P(None, None, None, "d"))
        sent = traffic(with_gradients(conv_with(geometry)), x, w)
    assert sum(sent.values()) <= 2 * (x.nbytes + w.nbytes)
