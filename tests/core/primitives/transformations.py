"""Transformations to take a primitive through. Each maps a function of one array to another."""

import jax
import jax.numpy as jnp


def to_loss(f):
    return lambda x: jnp.sum(jnp.square(f(x)))


TRANSFORMATIONS = {
    "value": lambda f: f,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),)),
    "grad": lambda f: jax.grad(to_loss(f)),
    "hessian": lambda f: jax.hessian(to_loss(f)),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(to_loss(f)), 1)(jnp.stack([x, -x], 1)),
}
