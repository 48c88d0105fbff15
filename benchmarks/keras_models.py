"""Times ``train_on_batch`` of three ``keras.applications`` models, stock and accelerated.

Run it as ``python -m benchmarks.keras_models``.
"""

import argparse
import os
import statistics
import time
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np

from flax_xla_ops.keras import accelerate

MODELS = ("MobileNetV2", "EfficientNetB0", "ConvNeXtTiny")
BATCH, PIXELS, CLASSES = 8, 96, 10
TOLERANCE = 1e-3
"""Relative to the largest logit. Rounding grows through many normalisations of a small batch."""


def largest_difference(stock: Any, ours: Any, images: np.ndarray) -> float:
    """Checks training mode too, since fresh moving statistics leave the logits near zero."""
    differences = []
    for training in False, True:
        want, got = (_logits(model, images, training) for model in (stock, ours))
        differences.append(np.abs(got - want).max() / np.abs(want).max())
    return float(np.max(differences))


def _logits(model: Any, images: np.ndarray, training: bool) -> np.ndarray:
    weights = [[v.value for v in group] for group in _variables(model)]
    run = jax.jit(lambda weights, x: model.stateless_call(*weights, x, training=training)[0])
    return np.asarray(run(weights, images))


def _variables(model: Any) -> tuple[Any, Any]:
    return model.trainable_variables, model.non_trainable_variables


def measure(name: str, rounds: int) -> str:
    """Returns one row of the table."""
    keras.utils.set_random_seed(0)
    stock = getattr(keras.applications, name)(
        weights=None, input_shape=(PIXELS, PIXELS, 3), classes=CLASSES, classifier_activation=None
    )
    ours = accelerate(stock)
    random = np.random.default_rng(0)
    images = random.uniform(0, 255, (BATCH, PIXELS, PIXELS, 3)).astype("float32")
    labels = random.integers(CLASSES, size=BATCH)
    if not (difference := largest_difference(stock, ours, images)) <= TOLERANCE:
        raise SystemExit(f"{name}: the outputs differ by {difference:.1e} of the largest.")

    for model in stock, ours:
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    samples: list[list[float]] = [[], []]
    for _ in range(1 + rounds):  # the first compiles
        for model, times in zip((stock, ours), samples, strict=True):
            start = time.perf_counter()
            model.train_on_batch(images, labels)
            keras.ops.convert_to_numpy(model.trainable_variables[0])  # waits for the update
            times.append(time.perf_counter() - start)
    slow, fast = (statistics.median(times[1:]) for times in samples)
    first = " / ".join(f"{times[0]:.0f}" for times in samples)
    cells = (name, f"{slow * 1e3:.0f}", f"{fast * 1e3:.0f}", f"{slow / fast:.1f}", first)
    return f"| {' | '.join(cells)} | {difference:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each model")
    options = parser.parse_args()
    print(f"`train_on_batch` with Adam, batch {BATCH}, {PIXELS} pixels\n")
    print("| model | stock, ms | ours, ms | speed-up | first step, stock / ours, s | difference |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in options.models:
        print(measure(name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
