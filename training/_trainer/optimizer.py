"""The optimiser that ``Options`` describe."""

from typing import Any

import optax

from flax_xla_ops.training._run_dir.names import map_named
from flax_xla_ops.training.options import Options


def adamw(options: Options) -> optax.GradientTransformation:
    return optax.adamw(schedule(options), weight_decay=options.weight_decay, mask=_decayed)


def schedule(options: Options) -> optax.Schedule:
    peak, warm_up = options.learning_rate, options.steps // 10
    after = {
        "cosine": optax.cosine_decay_schedule(peak, options.steps - warm_up),
        "linear": optax.linear_schedule(peak, 0.0, options.steps - warm_up),
        "constant": optax.constant_schedule(peak),
    }
    rising = optax.linear_schedule(peak / (warm_up + 1), peak, warm_up)
    return optax.join_schedules([rising, after[options.schedule]], [warm_up])


def _decayed(params: Any) -> Any:
    """By name too, since stacked layers' biases are matrices."""
    return map_named(lambda name, x: x.ndim > 1 and not name.endswith(("bias", "scale")), params)
