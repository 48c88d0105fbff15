"""The default optimiser: AdamW with a warm-up."""

import optax

from flax_xla_ops._core.types import PyTree
from flax_xla_ops.training._run_dir.leaf_names import map_with_names
from flax_xla_ops.training.options import Options


def make_adamw(options: Options) -> optax.GradientTransformation:
    schedule = make_schedule(options)
    return optax.adamw(schedule, weight_decay=options.weight_decay, mask=_weight_decay_mask)


def make_schedule(options: Options) -> optax.Schedule:
    """Returns a linear warm-up over a tenth of the steps, followed by ``options.schedule``."""
    peak, warmup_steps = options.learning_rate, options.steps // 10
    decays = {
        "cosine": optax.cosine_decay_schedule(peak, options.steps - warmup_steps),
        "linear": optax.linear_schedule(peak, 0.0, options.steps - warmup_steps),
        "constant": optax.constant_schedule(peak),
    }
    warmup = optax.linear_schedule(peak / (warmup_steps + 1), peak, warmup_steps)
    return optax.join_schedules([warmup, decays[options.schedule]], [warmup_steps])


def _weight_decay_mask(params: PyTree) -> PyTree:
    """Selects kernels and embeddings. Rank is not enough: stacked layers' biases are matrices."""
    return map_with_names(
        lambda name, x: x.ndim > 1 and not name.endswith(("bias", "scale")), params
    )
