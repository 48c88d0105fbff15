"""Tools for defining JAX primitives and their derivative and batching rules.

``jax.custom_vjp`` gives an op its own backward pass, but loses ``jvp`` and ``hessian``. These
keep every transformation:

- ``override`` copies one of lax's primitives, rules and all, to give it another lowering.
- ``rules`` builds a new primitive, such as one of a pair that are each other's transpose.
- ``linear_map`` gives a ``custom_jvp`` rule a hand-written transpose.
- ``opaque_call`` stops JAX from splitting a call by partial evaluation.
"""
