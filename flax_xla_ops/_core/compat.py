"""Version tests, and what we use of JAX, Flax and Keras that is not documented API.

After an upgrade, run ``tests/core/test_compat.py`` first. Each of its tests checks one detail
against the installed library, and this is the file to mend. A detail that is a behaviour, with no
name to import, stays in the code that relies on it, beside a comment that names its test.

Flax and Keras are imported only inside functions, so that ``ops`` loads nothing but JAX.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Protocol, TypeAlias

import jax
from jax import lax
from jax.core import eval_context as eval_context
from jax.core import eval_jaxpr as eval_jaxpr
from jax.core import max_dim as max_dim
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters.ad import UndefinedPrimal as UndefinedPrimal
from jax.interpreters.ad import Zero as Zero
from jax.interpreters.ad import add_tangents as add_tangents
from jax.interpreters.ad import defjvp as defjvp
from jax.interpreters.ad import deflinear2 as deflinear2
from jax.interpreters.ad import instantiate_zeros as instantiate_zeros
from jax.interpreters.ad import is_undefined_primal as is_undefined_primal
from jax.interpreters.ad import primitive_jvps as primitive_jvps
from jax.interpreters.ad import primitive_transposes as primitive_transposes
from jax.interpreters.batching import broadcast as broadcast
from jax.interpreters.batching import fancy_primitive_batchers as fancy_primitive_batchers
from jax.interpreters.mlir import LoweringRuleContext as LoweringRuleContext
from jax.interpreters.mlir import SPMDAxisContext
from jax.interpreters.mlir import lower_fun as lower_fun
from jax.interpreters.mlir import register_lowering as register_lowering
from jax.interpreters.partial_eval import dce_jaxpr as dce_jaxpr
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.types import Aval, PyTree, Shape, SpecEntry

# JAX: versions

XLA_OVERCOUNTS_KERNEL_GRADIENT = jax.__version_info__ < (0, 12, 1)
"""Whether XLA sums a convolution's kernel gradient once for each replica.

It does so when the rows are sharded over one mesh axis and replicated over another.
"""

INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
"""The ``inline`` of a ``jit`` that leaves no call in a jaxpr, so its kernels can fuse."""

# JAX: types and transformations

UnboundAxisError = NameError
"""What ``lax.axis_size`` and the collectives raise for an axis that nothing has bound."""


class BatchAxis(Protocol):
    """The first argument of a rule in ``fancy_primitive_batchers``: the axis that ``vmap`` maps."""

    name: Hashable
    size: int
    spmd_name: tuple[Hashable, ...] | None
    explicit_mesh_axis: SpecEntry


def get_varying_axes(aval: Aval) -> frozenset[str]:
    """Returns the manual axes that a value varies over, which its type records."""
    return aval.manual_axis_type.varying


def has_deferred_sums(spec: jax.P) -> bool:
    """Returns whether a spec defers a sum over devices, of the value or of its gradient."""
    return bool(spec.unreduced or spec.reduced)


def parse_scatter_mode(mode: str | lax.GatherScatterMode) -> lax.GatherScatterMode:
    """Returns the mode that a string such as ``"drop"`` names, with lax's own parser."""
    return lax.GatherScatterMode.from_any(mode)


def unflatten_outputs(traced: jax.stages.Traced, leaves: Sequence[jax.Array]) -> PyTree:
    """Gives ``leaves`` the structure of a traced function's result, which the trace records."""
    return traced.out_tree.unflatten(leaves)


def is_lowering_for_export(ctx: LoweringRuleContext) -> bool:
    """Returns whether ``jax.export`` is lowering, which the module's parameters record."""
    return ctx.module_context.lowering_parameters.for_export


def get_lowering_platforms(ctx: LoweringRuleContext) -> tuple[str, ...]:
    """Returns the platforms that a rule is lowering for, which its context or its module holds."""
    return tuple(ctx.platforms or ctx.module_context.platforms)


def count_partitioned_devices(ctx: LoweringRuleContext) -> int:
    """Returns the number of devices along the axes that no ``shard_map`` has made manual.

    A lowering's axis context holds the mesh inside ``shard_map``, and only a count outside.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, SPMDAxisContext):
        manual_sizes = (context.mesh.shape[axis] for axis in context.manual_axes)
        return context.mesh.size // math.prod(manual_sizes)
    return context.num_devices


# JAX: equations


def make_stand_in(stock: Primitive, bind: Callable[..., PyTree]) -> Primitive:
    """Returns a primitive for which ``eval_jaxpr`` calls ``bind``, as it needs no other rule."""
    stand_in = Primitive(stock.name)
    stand_in.multiple_results = stock.multiple_results
    stand_in.bind = bind  # type: ignore[method-assign]
    return stand_in


def use_eqn_context(eqn: JaxprEqn) -> AbstractContextManager[None]:
    """Restores the mesh and the settings that ``eqn`` was traced under, which it records."""
    return eqn.ctx.manager


def has_vmap_scope(eqn: JaxprEqn) -> bool:
    """Returns whether ``eqn`` was traced under ``vmap``, which only its name stack records."""
    return any(scope.name == "vmap" for scope in eqn.source_info.name_stack.stack)


def iter_source_lines(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """Yields the file and line of each call behind ``eqn``, outwards to the traced function."""
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        yield frame.file_name, frame.line_num


def get_jit_body(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the jaxpr that a ``jit`` equation calls, or ``None`` for any other equation."""
    return eqn.params["jaxpr"].jaxpr if eqn.primitive is primitives.jit_p else None


def get_psum_axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    """Returns the axes that a ``psum`` equation sums over."""
    return eqn.params["axes"]


def selects_maximum(params: Mapping[str, Any]) -> bool:
    """Returns whether a max or min pool's derivative, given its parameters, is a max pool's."""
    return params["select_prim"] is lax.ge_p


def unpack_while_params(params: Mapping[str, Any]) -> tuple[ClosedJaxpr, ClosedJaxpr, int, int]:
    """Returns a ``while`` equation's condition and body, then how many constants each takes."""
    return itemgetter("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")(params)


def wrap_custom_rule(
    wrapper: Callable[..., Any], rule: Callable[..., Any] | linear_util.WrappedFun
) -> Callable[..., Any] | linear_util.WrappedFun:
    """Returns ``partial(wrapper, rule)``, as a ``WrappedFun`` if JAX holds ``rule`` as one."""
    if not isinstance(rule, linear_util.WrappedFun):
        return partial(wrapper, rule)
    return linear_util.wrap_init(partial(wrapper, rule.call_wrapped), debug_info=rule.debug_info)


# JAX: primitives. Most are not exported, so they go by name.

SHARD_MAP = "shard_map"
EXPORTED_CALL = "call_exported"
HIJAX_CALL = "call_hi_primitive"
CALLBACKS = ("pure_callback", "io_callback")
FOREIGN_CALLS = ("ffi_call", "call_tf")

HIGHER_ORDER_PRIMITIVES = {
    "call",  # JAX 0.12 merges this and closed_call into eval_jaxpr
    "closed_call",
    "cond",
    "custom_linear_solve",
    "eval_jaxpr",
    "jit",
    "remat2",
    "scan",
    "while",
    SHARD_MAP,
}
"""They hold jaxprs among their parameters, and JAX itself lowers those."""

JAXPR_RULE_PARAMS = {
    "custom_jvp_call": "jvp_jaxpr_fun",
    "custom_vjp_call": "fwd_jaxpr_thunk",
    "linear_call": "transpose_thunk",
    "remat_opt": "fun_jaxpr_thunk",
}
"""For each primitive, the parameter that holds a function whose first result is a jaxpr."""

ARRAY_RULE_PARAMS = {"custom_vjp_call": "bwd", "custom_vmap_call": "rule"}
"""For each primitive, the parameter that holds a function that computes arrays."""

DEVICE_REDUCTIONS = {"psum_invariant", "pvary", "pmax", "pmin", "reduce_scatter", "all_gather"}
"""Inside ``shard_map``, they or their transposes reduce over devices."""

ZERO_PRESERVING = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}
"""They turn zeros into zeros, and JAX may apply them to a literal that it pads with."""

EINSUM_SUMS = {lax.reduce_p, lax.reduce_sum_p}
"""``jnp.einsum`` uses one of these for a sum within a single operand."""

# Flax: NNX


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Cell:
    """A mutable value that passes for an ``nnx.Variable`` with the three functions below."""

    value: jax.Array

    def get_raw_value(self) -> jax.Array:
        return self.value

    def set_raw_value(self, value: jax.Array) -> None:
        self.value = value


def is_variable(x: object) -> bool:
    """Returns whether ``x`` is an ``nnx.Variable`` or a ``Cell``, by a method only they have."""
    return hasattr(type(x), "set_raw_value")


def get_raw_value(variable: Any) -> PyTree:
    """Returns the very object that a variable holds, without running its hooks."""
    return variable.get_raw_value()


def set_raw_value(variable: Any, value: PyTree) -> None:
    """Makes a variable hold the very object ``value``, without running its hooks."""
    variable.set_raw_value(value)


def strip_variable_key(path: KeyPath) -> KeyPath:
    """Turns a path within an ``nnx.Variable`` into one within its value, which is its one child."""
    return path[1:]


def is_nnx_object(x: object) -> bool:
    """Returns whether ``x`` is an NNX module, optimizer or ``Rngs``, by its metaclass's module."""
    return type(type(x)).__module__.startswith("flax.nnx") and not is_variable(x)


def get_stream_key(stream: Any) -> Any:
    """Returns the variable that holds an ``nnx.RngStream``'s base key."""
    return stream.key


def get_stream_count(stream: Any) -> jax.Array:
    """Returns an ``nnx.RngStream``'s counter, an array that each draw replaces."""
    return get_raw_value(stream.count)


def is_rope_attention(fn: object) -> bool:
    """Returns whether ``fn`` is NNX's attention with rotary positions, which Flax 0.12.8 lacks."""
    from flax import nnx

    return fn is getattr(nnx, "dot_product_attention_with_rope", None)


# Flax: Linen

ScopeVariables: TypeAlias = tuple[Mapping[str, Any], ...]
"""A variable dictionary for each of the outermost scopes that a module and its attributes use."""


def lift_linen_method(
    transform: Callable[..., tuple[PyTree, ScopeVariables]],
    method: Callable[..., PyTree],
    module: Any,
) -> PyTree:
    """Runs a bound module's method through a transformation of pure functions.

    It rests on ``lift.pack`` and ``lift_direct_transform``, as Linen's own transformations do.

    Args:
        transform: Takes ``(run, scope_paths, variables, rngs)``, and returns a result and the
            variables to write back. ``run(variables, rngs, *args)`` is the pure form of
            ``method``, and returns its result and the mutable variables.
        method: Takes the module and the ``args`` of ``run``.
        module: The bound module.
    """
    from flax import linen
    from flax.core import lift
    from flax.linen.transforms import lift_direct_transform

    def transform_scopes(call: Callable[..., PyTree], scopes: Sequence[Any]) -> PyTree:
        paths = list(dict.fromkeys(scope.path for scope in scopes))
        outermost = [p for p in paths if not any(p[: len(other)] == other != p for other in paths)]

        def packed(
            make_scopes: Callable[..., Any], repack: Callable[..., Any], groups: Any, rngs: PyTree
        ) -> tuple[PyTree, tuple[ScopeVariables]]:
            def run(variables: ScopeVariables, rngs: PyTree, *args: Any) -> tuple[PyTree, PyTree]:
                inner_scopes = make_scopes((variables,), rngs)
                return call(inner_scopes, *args), repack(inner_scopes)[0]

            result, variables = transform(run, outermost, groups[0], rngs)
            return result, (variables,)

        # The filters put every collection, in and out, and every RNG stream into one group.
        return lift.pack(packed, [True], [True], [True])(scopes)

    return lift_direct_transform(transform_scopes, (linen.nowrap(method),), module)


def get_einsum_bias_shapes(
    layer: Any, equation: str, inputs: jax.Array, kernel: jax.Array
) -> tuple[Shape, Shape]:
    """Returns a ``linen.Einsum``'s bias shape, as stored and as added, by its private method."""
    return layer._get_bias_shape(equation, inputs, kernel)


def infer_linen_dtype(*arrays: ArrayLike | None, dtype: DTypeLike | None) -> DTypeLike:
    """Returns the dtype that Linen's normalisation layers give their result, by their helper."""
    from flax.linen.dtypes import canonicalize_dtype

    return canonicalize_dtype(*arrays, dtype=dtype)


# Keras


def get_sublayers(layer: Any) -> list[Any]:
    """Returns the layers that ``layer`` holds directly. Unless it is a model, ``vars`` has them."""
    import keras

    def find_layers(value: object) -> Iterator[Any]:
        if isinstance(value, keras.Layer):
            yield value
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from find_layers(item)

    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list({id(sublayer): sublayer for sublayer in find_layers(vars(layer))}.values())


def is_inferring_shapes(inputs: PyTree) -> bool:
    """Returns whether Keras is tracing ``inputs`` only to infer a custom layer's output shapes.

    Keras then replaces each ``None`` size with a symbolic dimension of this name. Those of
    ``jax.export`` have other names, and their trace must do the real work.
    """
    return any("dynamic_dimension" in str(x.shape) for x in jax.tree.leaves(inputs))


def trace_output_spec(layer: Any, inputs: PyTree) -> PyTree:
    """Returns a layer's symbolic outputs by tracing ``call``, as its base class does."""
    import keras

    return keras.Operation.compute_output_spec(layer, inputs)


def find_optional_inputs(model: Any) -> list[Any]:
    """Returns a Functional model's optional inputs. Only their ``InputLayer`` records that."""
    return [x.output for x in model.layers if hasattr(x, "batch_shape") and x.optional]


def make_scope_with_losses() -> tuple[Any, list[jax.Array]]:
    """Returns a ``keras.StatelessScope``, and the list in which it collects added losses."""
    import keras

    scope = keras.StatelessScope(collect_losses=True)
    return scope, scope.losses


def set_in_scope(scope: Any, variable: Any, value: jax.Array) -> None:
    """Sets a variable's value in a ``keras.StatelessScope``, by a method that checks no shape."""
    scope.add_update((variable, value))


def get_backend_mesh(distribution: Any) -> jax.sharding.Mesh:
    """Returns the JAX mesh behind a Keras distribution's ``DeviceMesh``."""
    return distribution.device_mesh.backend_mesh


def draw_seed(dropout: Any) -> jax.Array:
    """Returns the next seed from a ``Dropout`` layer's generator, as its own ``call`` would."""
    return dropout.seed_generator.next()


def advance_seed(state: jax.Array) -> jax.Array:
    """Returns a ``SeedGenerator``'s state after one draw. The state is ``[seed, counter]``."""
    return state.at[1].add(1)


def is_max_pooling(layer: Any) -> bool:
    """Returns whether a pooling layer takes maxima, which the pools' shared base class records."""
    return layer.pool_mode == "max"


def refresh_normalization(layer: Any) -> None:
    """Makes a ``Normalization`` layer reread its weights, since it computes with a snapshot."""
    layer.finalize_state()
