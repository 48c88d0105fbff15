"""The undocumented details of JAX, Flax and Keras that we rely on, with one test for each.

Run this first after an upgrade. Mend a failure in ``_core/compat.py``, or else where the source
names the test. The tests use no other part of this library, so that each fails only for its detail.
"""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen, nnx
from jax import P, lax
from jax.custom_derivatives import linear_call
from jax.experimental import hijax, io_callback
from jax.extend.core import Jaxpr, Literal, Primitive, jaxprs_in_params, primitives
from jax.sharding import AxisType

from flax_xla_ops._core import compat

X = np.arange(4, dtype=np.float32)
IMAGE = np.ones((1, 4, 4, 1), np.float32)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("d", "e"), (kind, kind))


def trace(f, *args):
    return jax.make_jaxpr(f)(*args).jaxpr


def last_eqn(f, *args):
    return trace(f, *args).eqns[-1]


def collect_primitives(jaxpr):
    inner = (nested for eqn in jaxpr.eqns for nested in jaxprs_in_params(eqn.params))
    return {eqn.primitive for eqn in jaxpr.eqns}.union(*map(collect_primitives, inner))


def on_shards(f):
    """Returns ``f`` on shards of ``X`` over the axis ``d``."""
    return jax.shard_map(f, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"))


def trace_on_shards(f):
    (body,) = jaxprs_in_params(last_eqn(on_shards(f), X).params)
    return body


def make_double():
    """Returns a new primitive that doubles its operand, and has no transformation rules."""
    primitive = Primitive("double")
    primitive.def_impl(lambda x: 2 * x)
    primitive.def_abstract_eval(lambda x: x)
    return primitive


# JAX: versions


def test_xla_overcounts_kernel_gradient_only_before_0_12_1():
    def kernel_gradient(x):
        def loss(kernel):
            numbers = ("NHWC", "HWIO", "NHWC")
            y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)
            return (y * x).sum()

        return jax.grad(loss)(jnp.ones((3, 3, 2, 2)))

    x = jax.device_put(
        np.ones((2, 8, 8, 2), "float32"), jax.NamedSharding(make_mesh(), P(None, "d"))
    )
    centre = np.asarray(jax.jit(kernel_gradient)(x))[1, 1, 0, 0]
    assert (centre != 2 * 8 * 8) == compat.XLA_OVERCOUNTS_KERNEL_GRADIENT


# JAX: jax.core and jax.interpreters


def test_eval_jaxpr_takes_constants_then_arguments():
    closed = jax.make_jaxpr(lambda x: x - X)(X)
    (y,) = compat.eval_jaxpr(closed.jaxpr, closed.consts, 3 * X)
    np.testing.assert_array_equal(y, 2 * X)


def test_eval_context_lets_a_trace_read_the_concrete_mesh():
    def check():
        with compat.eval_context():
            assert jax.sharding.get_mesh() == make_mesh()

    with jax.set_mesh(make_mesh()):
        trace(check)


def test_max_dim_takes_symbolic_sizes():
    (n,) = jax.export.symbolic_shape("n")
    assert (compat.max_dim(n, 0), compat.max_dim(-1, 0)) == (n, 0)


def test_dce_jaxpr_returns_which_inputs_are_used():
    jaxpr = trace(lambda x, y: (x + 1, y + 1), X, X)
    assert compat.dce_jaxpr(jaxpr, [False, True])[1] == [False, True]


def test_jvp_rule_gets_a_symbolic_zero_for_a_constant():
    primitive, seen = Primitive("first"), []

    def rule(primals, tangents):
        seen.extend(tangents)
        return primals[0], tangents[0]

    compat.primitive_jvps[primitive] = rule
    jax.jvp(lambda x: primitive.bind(x, X), (X,), (X,))
    assert [isinstance(tangent, compat.Zero) for tangent in seen] == [False, True]


def test_symbolic_zero_is_added_and_instantiated():
    zero = compat.Zero(jax.typeof(X).to_tangent_aval())
    assert compat.add_tangents(zero, X) is X
    np.testing.assert_array_equal(compat.instantiate_zeros(zero), 0 * X, strict=True)


@pytest.mark.parametrize(
    ("rule", "want"), [(lambda t, x: 2 * t, 2), (None, 0)], ids=["rule", "none"]
)
def test_defjvp_takes_a_rule_or_none_for_each_operand(rule, want):
    compat.defjvp(double := make_double(), rule)
    assert jax.jvp(double.bind, (1.0,), (1.0,))[1] == want


def test_transpose_rule_gets_an_undefined_primal_with_an_aval():
    def rule(cotangent, x):
        assert isinstance(x, compat.UndefinedPrimal)
        assert compat.is_undefined_primal(x)
        assert x.aval.shape == X.shape
        return [2 * cotangent]

    compat.primitive_transposes[double := make_double()] = rule
    np.testing.assert_array_equal(jax.linear_transpose(double.bind, X)(X)[0], 2 * X)


def test_deflinear2_gives_both_modes():
    compat.deflinear2(double := make_double(), lambda cotangent, x: [2 * cotangent])
    assert jax.jvp(double.bind, (1.0,), (1.0,))[1] == jax.grad(double.bind)(1.0) == 2


def record_batch_axis(x, **options):
    seen = []

    def rule(axis, operands, dims):
        seen.append(axis)
        return operands[0], dims[0]

    compat.fancy_primitive_batchers[double := make_double()] = rule
    trace(jax.vmap(double.bind, **options), x)
    return seen[0]


def test_batching_rule_gets_the_axis_name_and_size():
    with jax.set_mesh(make_mesh()):
        axis = record_batch_axis(X, axis_name="i", spmd_axis_name="d")
    assert (axis.name, axis.size, axis.spmd_name) == ("i", 4, ("d",))


def test_batching_rule_gets_the_explicit_mesh_axis():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        axis = record_batch_axis(jax.device_put(X, P("d")))
    assert P(axis.explicit_mesh_axis) == P("d")


def test_broadcast_takes_size_dimension_and_mesh_axis():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x = jax.device_put(X, P())
        aval = trace(lambda x: compat.broadcast(x, 6, 0, "d"), x).outvars[0].aval
    assert (aval.shape, aval.sharding.spec) == ((6, 4), P("d", None))


def test_lower_fun_traces_with_the_avals_of_its_context():
    seen = []

    def rule(ctx, x):
        assert isinstance(ctx, compat.LoweringRuleContext)
        lower = compat.lower_fun(lambda x: seen.append(jax.typeof(x)) or x, multiple_results=False)
        return lower(ctx.replace(avals_in=[ctx.avals_in[0].update(weak_type=True)]), x)

    compat.register_lowering(double := make_double(), rule)
    jax.jit(double.bind).lower(X)
    assert seen[0].weak_type


def test_abstract_eval_returns_a_type_and_effects():
    aval = jax.typeof(X)
    primitive = Primitive("copy")
    primitive.def_effectful_abstract_eval(lax.neg_p.abstract_eval)
    assert primitive.abstract_eval(aval) == (aval, set())


# JAX: types and transformations


@pytest.mark.parametrize("use", [lax.axis_size, partial(lax.psum, X)], ids=["axis_size", "psum"])
def test_unbound_axis_error(use):
    with pytest.raises(compat.UnboundAxisError):
        trace(lambda: use("unbound"))


def test_type_records_varying_axes():
    body = trace_on_shards(lambda x: lax.psum(x, "d"))
    variables = body.invars[0], body.eqns[0].outvars[0]
    assert [compat.get_varying_axes(x.aval) for x in variables] == [{"d"}, set()]


def test_spec_records_deferred_sums():
    specs = P("d"), P(unreduced={"d"}), P(reduced={"d"})
    assert list(map(compat.has_deferred_sums, specs)) == [False, True, True]


def test_scatter_mode_is_parsed_from_a_string_or_itself():
    drop = lax.GatherScatterMode.FILL_OR_DROP
    assert compat.parse_scatter_mode("drop") is compat.parse_scatter_mode(drop) is drop


def test_indexing_numbers_keep_their_field_order():
    assert " ".join(lax.GatherDimensionNumbers._fields) == (
        "offset_dims collapsed_slice_dims start_index_map "
        "operand_batching_dims start_indices_batching_dims"
    )
    assert " ".join(lax.ScatterDimensionNumbers._fields) == (
        "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
        "operand_batching_dims scatter_indices_batching_dims"
    )


def test_traced_function_records_its_output_structure():
    traced = jax.jit(lambda x: {"a": x, "b": [x]}).trace(X)
    assert compat.unflatten_outputs(traced, [1, 2]) == {"a": 1, "b": [2]}


def test_jit_can_inline_while_tracing():
    inlined = jax.jit(lax.sin, inline=compat.INLINE_WHILE_TRACING)
    assert last_eqn(inlined, X).primitive is lax.sin_p


@pytest.mark.parametrize("platforms", [("cpu",), ("cpu", "cuda")], ids=str)
def test_lowering_context_holds_its_platforms(platforms):
    seen = []
    compat.register_lowering(
        double := make_double(),
        lambda ctx, x: seen.append(compat.get_lowering_platforms(ctx)) or [x],
        cacheable=False,
    )
    jax.export.export(jax.jit(double.bind), platforms=platforms)(X)
    assert seen == [platforms]


def test_lowering_context_knows_whether_it_is_for_export():
    seen = []
    compat.register_lowering(
        double := make_double(),
        lambda ctx, x: seen.append(compat.is_lowering_for_export(ctx)) or [x],
    )
    function = jax.jit(double.bind)
    function.lower(X)
    jax.export.export(function)(X)
    assert seen == [False, True]


@pytest.mark.parametrize(("manual", "want"), [("", 8), ("d", 4), ("de", 1)])
def test_lowering_context_counts_partitioned_devices(manual, want):
    seen = []
    compat.register_lowering(
        double := make_double(),
        lambda ctx, x: seen.append(compat.count_partitioned_devices(ctx)) or [x],
    )
    mapped = jax.shard_map(double.bind, in_specs=P(), out_specs=P(), axis_names=set(manual))
    with jax.set_mesh(make_mesh()):
        jax.jit(mapped if manual else double.bind).lower(jax.device_put(X, P()))
    assert seen == [want]


def test_shard_map_reads_out_specs_after_tracing():
    out_specs = []

    def body(x):
        out_specs.append(P("d"))
        return [x]

    mapped = jax.shard_map(body, mesh=make_mesh(), in_specs=P("d"), out_specs=out_specs)
    assert jax.eval_shape(mapped, X)[0].shape == X.shape


def test_ppermute_numbers_devices_in_mesh_order():
    spec = P(("d", "e"))
    send = partial(lax.ppermute, axis_name=("d", "e"), perm=[(0, 1)])
    mapped = jax.shard_map(send, mesh=make_mesh(), in_specs=spec, out_specs=spec)
    assert np.flatnonzero(jax.jit(mapped)(np.ones(8))).tolist() == [1]


def test_transposed_operations_are_named_transpose():
    text = jax.jit(jax.grad(jnp.sin)).lower(1.0).as_text(debug_info=True)
    assert "transpose(" in text


# JAX: equations


def test_eval_jaxpr_calls_only_the_bind_of_a_stand_in():
    jaxpr = trace(lambda x: lax.top_k(x, 2), X)
    stand_in = compat.make_stand_in(lax.top_k_p, lambda x, k, **_: [x, k])
    replaced = jaxpr.replace(eqns=[jaxpr.eqns[0].replace(primitive=stand_in)])
    assert compat.eval_jaxpr(replaced, [], X)[1] == 2


def test_eqn_records_its_mesh():
    with compat.use_eqn_context(trace_on_shards(lax.neg).eqns[0]):
        assert jax.sharding.get_abstract_mesh().manual_axes == ("d", "e")


def test_eqn_records_vmap_in_its_name_stack():
    assert compat.has_vmap_scope(last_eqn(jax.vmap(lax.neg), X))
    assert not compat.has_vmap_scope(last_eqn(lax.neg, X))


def test_eqn_records_source_lines_only_within_its_trace():
    eqn, line = last_eqn(lambda x: lax.neg(x), X), inspect.currentframe().f_lineno
    # Traces are cached, so any line beyond the traced function could be an earlier caller's.
    assert [x for x in compat.iter_source_lines(eqn) if x[0] == __file__] == [(__file__, line)]


def test_jit_eqn_holds_its_body():
    (inner,) = compat.get_jit_body(last_eqn(jax.jit(lax.neg), X)).eqns
    assert inner.primitive is lax.neg_p
    assert compat.get_jit_body(inner) is None


def test_psum_eqn_holds_its_axes():
    (eqn,) = jax.make_jaxpr(lambda x: lax.psum(x, "i"), axis_env=[("i", 2)])(X).eqns
    assert eqn.primitive is lax.psum_p
    assert compat.get_psum_axes(eqn) == ("i",)


def test_while_eqn_holds_two_jaxprs_and_their_constant_counts():
    def loop(limit, a, b):
        return lax.while_loop(lambda x: x < limit, lambda x: a * x + b, 0.0)

    eqn = last_eqn(loop, 1.0, 2.0, 3.0)
    assert eqn.primitive is primitives.while_p
    assert len(eqn.params) == 4
    cond, body, *counts = compat.unpack_while_params(eqn.params)
    assert [len(cond.in_avals), len(body.in_avals), *counts] == [2, 3, 1, 2]


def pool(x, init=0.0, reducer=lax.add):
    return lax.reduce_window(x, init, reducer, (2,), (2,), "VALID")


@pytest.mark.parametrize(("init", "reducer"), [(-np.inf, lax.max), (np.inf, lax.min)])
def test_pool_derivatives_record_which_extreme_they_select(init, reducer):
    f = partial(pool, init=init, reducer=reducer)
    forward = last_eqn(lambda x: jax.jvp(f, (x,), (x,)), X)
    eqns = trace(jax.grad(lambda x: f(x).sum()), X).eqns
    (backward,) = (eqn for eqn in eqns if eqn.primitive is lax.select_and_scatter_add_p)
    assert forward.primitive is lax.select_and_gather_add_p
    for eqn in forward, backward:
        assert compat.selects_maximum(eqn.params) == (reducer is lax.max)


def test_window_sum_transposes_to_a_pad_and_a_sum():
    *casts, pad, total = trace_on_shards(lambda x: jax.linear_transpose(pool, x)(x[:1])[0]).eqns
    assert (pad.primitive, total.primitive) == (lax.pad_p, lax.reduce_window_sum_p)
    producers, zero = {id(eqn.outvars[0]): eqn for eqn in casts}, pad.invars[1]
    while not isinstance(zero, Literal):
        assert producers[id(zero)].primitive.name in compat.ZERO_PRESERVING
        zero = producers[id(zero)].invars[0]
    assert zero.val == 0


# JAX: primitives


def solve(x):
    return lax.custom_linear_solve(lax.neg, x, lambda _, b: -b)


HIGHER_ORDER = {
    "cond": lambda x: lax.cond(x[0] > 0, lax.neg, lax.abs, x),
    "custom_linear_solve": solve,
    "jit": jax.jit(lax.neg),
    "checkpoint": jax.checkpoint(lax.neg),
    "scan": lambda x: lax.map(lax.neg, x),
    "shard_map": lambda x: on_shards(lax.neg)(x),
    "while": lambda x: lax.while_loop(lambda x: x[0] > 0, lax.neg, x),
}


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_higher_order_primitive_name(name):
    assert last_eqn(HIGHER_ORDER[name], X).primitive.name in compat.HIGHER_ORDER_PRIMITIVES


def test_call_primitive_names():
    assert {primitives.call_p.name, primitives.closed_call_p.name} <= compat.HIGHER_ORDER_PRIMITIVES


def test_shard_map_primitive_name():
    assert last_eqn(on_shards(lax.neg), X).primitive.name == compat.SHARD_MAP


def test_exported_call_primitive_name():
    exported = jax.export.export(jax.jit(lax.neg))(X)
    used = collect_primitives(trace(exported.call, X))
    assert compat.EXPORTED_CALL in {primitive.name for primitive in used}


def test_hijax_call_primitive_name():
    class Negate(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):  # JAX 0.12 renames it
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return -x

    assert last_eqn(Negate(jax.typeof(X)), X).primitive.name == compat.HIJAX_CALL


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_callback_primitive_name(callback):
    assert last_eqn(partial(callback, np.negative, X), X).primitive.name in compat.CALLBACKS


def test_ffi_call_primitive_name():
    assert last_eqn(jax.ffi.ffi_call("target", X), X).primitive.name in compat.FOREIGN_CALLS


DEVICE_REDUCTIONS = {
    "psum": lax.psum,
    "pmax": lax.pmax,
    "pmin": lax.pmin,
    "psum_scatter": partial(lax.psum_scatter, tiled=True),
    "all_gather": lax.all_gather,
    "pcast": lambda x, _: lax.pcast(x, "e", to="varying").sum(),
}


@pytest.mark.parametrize("name", DEVICE_REDUCTIONS)
def test_device_reduction_primitive_name(name):
    def body(x):
        DEVICE_REDUCTIONS[name](x, "d")
        return x

    assert trace_on_shards(body).eqns[0].primitive.name in compat.DEVICE_REDUCTIONS


def test_einsum_sums_within_an_operand_by_a_reduction():
    x = X.astype(jnp.bfloat16)
    assert compat.EINSUM_SUMS & collect_primitives(trace(partial(jnp.einsum, "i,j->j"), x, x))
    assert not compat.EINSUM_SUMS & collect_primitives(trace(partial(jnp.einsum, "i,i->"), x, x))


def make_custom_jvp():
    f = jax.custom_jvp(lambda x: -x)
    f.defjvp(lambda primals, tangents: (-primals[0], -tangents[0]))
    return f


def make_custom_vjp(**options):
    f = jax.custom_vjp(lambda x: -x)
    f.defvjp(lambda x: (-x, x), lambda _, cotangent: (-cotangent,), **options)
    return f


def make_custom_vmap():
    f = jax.custom_batching.custom_vmap(lambda x: -x)
    f.def_vmap(lambda size, is_batched, x: (-x, True))
    return f


def grad_of(f):
    return jax.grad(lambda x: f(x).sum())


def run_rule(rule_params, name, f, transform):
    """Traces ``transform(f)``, and returns what the rule of the primitive ``name`` returned."""
    results = []

    def record(rule, *args):
        results.append(rule(*args))
        return results[-1]

    def wrap(eqn):
        if eqn.primitive.name != name:
            return eqn
        key = rule_params[name]
        return eqn.replace(
            params=eqn.params | {key: compat.wrap_custom_rule(record, eqn.params[key])}
        )

    closed = jax.make_jaxpr(f)(X)
    jaxpr = closed.jaxpr.replace(eqns=list(map(wrap, closed.eqns)))
    trace(transform(lambda x: compat.eval_jaxpr(jaxpr, closed.consts, x)[0]), X)
    assert results, f"No rule of a primitive named {name} was called."
    return results[0]


JAXPR_RULES = {
    "custom_jvp_call": (make_custom_jvp(), grad_of),
    "custom_vjp_call": (make_custom_vjp(), grad_of),
    "linear_call": (lambda x: linear_call(lambda _, x: -x, lambda _, t: -t, (), x), grad_of),
    "remat_opt": (
        lambda x: jax.vjp(make_custom_vjp(optimize_remat=True), x),
        lambda f: lambda x: compat.dce_jaxpr(trace(f, x), [True]) and x,
    ),
}
ARRAY_RULES = {
    "custom_vjp_call": (make_custom_vjp(), grad_of),
    "custom_vmap_call": (make_custom_vmap(), lambda f: lambda x: jax.vmap(f)(x[None])),
}


@pytest.mark.parametrize("name", compat.JAXPR_RULE_PARAMS)
def test_custom_rule_returns_a_jaxpr_first(name):
    first, *_ = run_rule(compat.JAXPR_RULE_PARAMS, name, *JAXPR_RULES[name])
    assert isinstance(getattr(first, "jaxpr", first), Jaxpr)


@pytest.mark.parametrize("name", compat.ARRAY_RULE_PARAMS)
def test_custom_rule_returns_arrays(name):
    result = run_rule(compat.ARRAY_RULE_PARAMS, name, *ARRAY_RULES[name])
    assert isinstance(jax.tree.leaves(result)[0], jax.Array)


# Flax: NNX


def test_only_variables_have_set_raw_value():
    assert compat.is_variable(nnx.Param(X))
    assert compat.is_variable(compat.Cell(X))
    assert not any(map(compat.is_variable, (X, nnx.Module(), nnx.Rngs(0), nnx.Param)))


def test_raw_value_bypasses_hooks():
    class Hooked(nnx.Param):
        get_value = set_value = None

    variable = Hooked(0)
    compat.set_raw_value(variable, X)
    assert compat.get_raw_value(variable) is X


def test_variable_has_its_value_as_its_one_child():
    ((path, leaf),) = jax.tree.leaves_with_path(nnx.Param({"a": X}))
    assert leaf is X
    assert jax.tree_util.keystr(compat.strip_variable_key(path)) == "['a']"


def test_nnx_objects_have_a_metaclass_from_nnx():
    class NotPytree(nnx.Module, pytree=False):
        pass

    assert all(map(compat.is_nnx_object, (nnx.Module(), NotPytree(), nnx.Rngs(0))))
    assert not any(map(compat.is_nnx_object, (nnx.Param(X), linen.Dense(1), X)))


@pytest.mark.parametrize("new", [object.__new__, nnx.Linear.__new__], ids=["object", "own"])
def test_nnx_object_is_rebuilt_from_its_vars(new):
    layer, copy = nnx.eval_shape(lambda: nnx.Linear(4, 2, rngs=nnx.Rngs(0))), new(nnx.Linear)
    vars(copy).update(vars(layer))
    assert copy.kernel is layer.kernel
    assert jax.tree.structure(copy) == jax.tree.structure(layer)
    assert jax.eval_shape(nnx.Linear.__call__, copy, X).shape == (2,)


def test_rng_stream_draws_from_its_key_variable():
    stream = nnx.Rngs(0).default
    compat.set_raw_value(compat.get_stream_key(stream), jax.random.key(1))
    assert stream() == nnx.Rngs(1).default()


def test_rng_stream_replaces_its_count_on_each_draw():
    stream = nnx.Rngs(0).default
    before = compat.get_stream_count(stream)
    assert compat.get_stream_count(stream) is before
    stream()
    assert compat.get_stream_count(stream) is not before


def test_rope_attention_takes_rope_and_input_positions():
    assert not compat.is_rope_attention(nnx.dot_product_attention)
    if not hasattr(nnx, "RoPE"):
        pytest.skip("This Flax has no rotary positions.")
    (attend,) = filter(compat.is_rope_attention, vars(nnx).values())
    parameters = inspect.signature(attend).parameters
    assert list(parameters) == ["query", "key", "value", "rope", "input_positions", "kwargs"]


def test_nnx_attention_passes_its_options_by_keyword():
    seen = {}

    def attend(query, key, value, **options):
        seen.update(options)
        return query

    def run():
        nnx.MultiHeadAttention(1, 4, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))(X[None])

    trace(run)
    used = {"mask", "dropout_rng", "dropout_rate", "deterministic", "precision", "module"}
    # A further option would be lost where ops.dot_product_attention replaces stock's function.
    assert set(seen) - {"is_causal"} == used | {"broadcast_dropout", "dtype"}


def init_and_call(layer, x=IMAGE):
    return layer.init_with_output(jax.random.key(0), x)


@pytest.mark.parametrize(
    ("cls", "sizes"),
    [
        pytest.param(nnx.Linear, (1, 3), id="nnx.Linear"),
        pytest.param(nnx.LinearGeneral, (1, 3), id="nnx.LinearGeneral"),
        pytest.param(nnx.Conv, (1, 3, (2, 2)), id="nnx.Conv"),
        pytest.param(linen.Dense, (3,), id="linen.Dense"),
        pytest.param(linen.DenseGeneral, (3,), id="linen.DenseGeneral"),
        pytest.param(linen.Conv, (3, (2, 2)), id="linen.Conv"),
    ],
)
def test_flax_passes_the_kernel_last_to_a_hook(cls, sizes):
    name, shapes = "conv_general_dilated" if cls.__name__ == "Conv" else "dot_general", []

    def hook(*args, **kwargs):
        shapes.extend(x.shape for x in args if isinstance(x, jax.Array))
        return getattr(lax, name)(*args, **kwargs)

    make = partial(cls, *sizes, **{name: hook})
    is_nnx = issubclass(cls, nnx.Module)
    trace(lambda x: make(rngs=nnx.Rngs(0))(x) if is_nnx else init_and_call(make(), x), IMAGE)
    assert shapes[-1][-2:] == (1, 3)


# Flax: Linen


def test_linen_lifts_a_method_to_a_function_of_each_outermost_scope():
    def transform(run, scope_paths, variables, rngs):
        by_path = dict(zip(scope_paths, variables, strict=True))
        assert by_path == {("inner",): {"state": {"n": 1}}, ("shared",): {"state": {"n": 2}}}
        return run(jax.tree.map(lambda n: 10 * n, variables), rngs, 3)

    def add(module, step):
        module.put_variable("state", "n", module.get_variable("state", "n") + step)
        return module.other.get_variable("state", "n"), module.has_rng("noise")

    class Holder(linen.Module):
        other: linen.Module | None = None

    class Outer(linen.Module):
        @linen.compact
        def __call__(self):
            inner = Holder(Holder(name="shared"), name="inner")
            return compat.lift_linen_method(transform, add, inner)

    state = {"inner": {"n": 1}, "shared": {"n": 2}}
    y, new = Outer().apply({"state": state}, rngs={"noise": jax.random.key(0)}, mutable=True)
    assert (y, new["state"]["inner"]) == ((20, True), {"n": 13})


def test_linen_einsum_infers_its_bias_shapes():
    layer = linen.Einsum((1, 2, 3))
    shapes = compat.get_einsum_bias_shapes(layer, "...a,abc->...bc", IMAGE, np.ones((1, 2, 3)))
    assert list(map(tuple, shapes)) == [(2, 3), (1, 1, 1, 2, 3)]


def test_linen_infers_an_inexact_dtype_unless_given_one():
    assert compat.infer_linen_dtype(np.int32(1), None, dtype=None) == jnp.float32
    assert compat.infer_linen_dtype(X, dtype=jnp.bfloat16) == jnp.bfloat16


def test_linen_attention_filters_options_by_signature():
    seen = {}

    def attend(query, key, value, **options):
        seen.update(options)
        return query

    attend.__signature__ = inspect.signature(lambda *, mask, dropout_rng: None)
    trace(lambda: init_and_call(linen.MultiHeadDotProductAttention(1, attention_fn=attend)))
    assert set(seen) == {"mask", "dropout_rng"}


def test_linen_module_shares_the_scope_that_is_its_parent():
    class Outer(linen.Module):
        def __call__(self, x):
            return linen.Dense(1, parent=self.scope)(x)

    _, variables = jax.eval_shape(lambda: init_and_call(Outer()))
    assert set(variables["params"]) == {"kernel", "bias"}


def test_linen_module_takes_object_setattr():
    class Widened(linen.Dense):
        def __call__(self, x):
            object.__setattr__(self, "features", 5)
            return super().__call__(x)

    y, _ = jax.eval_shape(lambda: init_and_call(Widened(1)))
    assert y.shape[-1] == 5


# Keras


class Spy(keras.Layer):
    """Passes its input to a function, and returns it."""

    def __init__(self, f):
        super().__init__()
        self.f = f

    def call(self, x):
        self.f(x)
        return x


def test_keras_layer_keeps_its_sublayers_in_vars():
    layer, (a, b, c) = keras.Layer(), (keras.Layer() for _ in range(3))
    layer.a, layer.nested = a, [b, {"c": c}]
    a.deeper = keras.Layer()
    assert sorted(map(id, compat.get_sublayers(layer))) == sorted(map(id, (a, b, c)))


def test_keras_classes_are_defined_in_keras_modules():
    x = keras.Input((4,))
    for builtin in keras.layers.Dense(1), keras.Model(x, x + 1), keras.Sequential():
        assert type(builtin).__module__.startswith("keras.")


def test_keras_names_unknown_sizes_dynamic_dimension():
    seen = []
    layer = Spy(lambda x: seen.append(compat.is_inferring_shapes(x)))
    layer(keras.Input((4,)))
    assert seen[-1]
    layer(X[None])
    assert not seen[-1]


def test_keras_operation_infers_outputs_by_tracing_call():
    class Total(keras.Layer):
        def call(self, x):
            return x.sum(0)

        def compute_output_shape(self, input_shape):
            return input_shape

    assert compat.trace_output_spec(Total(), keras.KerasTensor((2, 3))).shape == (3,)


def test_keras_input_layer_records_that_it_is_optional():
    required, optional = keras.Input((4,)), keras.Input((4,), optional=True)
    (found,) = compat.find_optional_inputs(keras.Model([required, optional], required + optional))
    assert found is optional


def test_stateless_scope_collects_losses():
    scope, losses = compat.make_scope_with_losses()
    with scope:
        keras.Layer().add_loss(loss := jnp.float32(1))
    assert list(map(id, losses)) == [id(loss)]


def test_keras_tracks_losses_by_id():
    layer, (scope, losses) = keras.Layer(), compat.make_scope_with_losses()
    with scope:
        layer.add_loss(own := jnp.float32(1))
        losses.append(jnp.float32(2))
        assert list(map(id, layer.losses)) == [id(own)]
        losses.append(own)
        assert len(layer.losses) == 2


def test_stateless_scope_takes_a_value_of_another_shape():
    variable, shard = keras.Variable(X), jnp.asarray(X[:2])
    with keras.StatelessScope() as scope:
        compat.set_in_scope(scope, variable, shard)
        assert keras.ops.convert_to_tensor(variable).shape == (2,)
    assert scope.get_current_value(variable) is shard


def test_keras_distribution_holds_a_jax_mesh():
    devices = keras.distribution.DeviceMesh((8,), ["d"], keras.distribution.list_devices())
    mesh = compat.get_backend_mesh(keras.distribution.DataParallel(device_mesh=devices))
    assert isinstance(mesh, jax.sharding.Mesh)
    assert dict(mesh.shape) == {"d": 8}


def test_keras_dropout_draws_from_its_seed_generator():
    x, first, second = jnp.ones(64), *(keras.layers.Dropout(0.5, seed=1) for _ in range(2))
    got = keras.random.dropout(x, 0.5, seed=compat.draw_seed(first))
    np.testing.assert_array_equal(got, second(x, training=True))


def test_keras_seed_state_is_a_seed_and_a_counter():
    layer = keras.layers.Dropout(0.5, seed=7)
    (state,) = layer.variables
    want = compat.advance_seed(state.value)
    compat.draw_seed(layer)
    np.testing.assert_array_equal(state.value, want)


def test_keras_pooling_layer_records_its_mode():
    assert compat.is_max_pooling(keras.layers.MaxPooling1D(2))
    assert not compat.is_max_pooling(keras.layers.AveragePooling1D(2))


def test_keras_normalization_rereads_its_weights():
    layer = keras.layers.Normalization(axis=None)
    layer.build((4,))
    layer.weights[0].assign(1.0)
    compat.refresh_normalization(layer)
    np.testing.assert_array_equal(np.ravel(layer(X)), X - 1)


def test_keras_quantizes_a_subclass_that_defines_its_geometry():
    class Dense(keras.layers.Dense):
        def _quantization_geometry(self):
            return super()._quantization_geometry()

    layer = Dense(1, kernel_initializer="ones")
    layer.build((1,))
    layer.quantize("int8")
    assert layer.quantization_mode == "int8"


def test_keras_renormalisation_calls_moments():
    seen = []

    class Norm(keras.layers.BatchNormalization):
        def _moments(self, inputs, mask):
            seen.append((inputs.shape, mask))
            return jnp.zeros(1), jnp.ones(1)

    layer = Norm(renorm=True)
    layer.build((4, 1))
    with keras.StatelessScope():
        trace(partial(layer, training=True), X[:, None])
    assert seen == [((4, 1), None)]


def test_a_jit_that_is_inlined_while_tracing_leaves_no_call():
    inlined = jax.jit(lambda x: x * 2, inline=compat.INLINE_WHILE_TRACING)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(inlined)(1.0).eqns] == ["mul"]
