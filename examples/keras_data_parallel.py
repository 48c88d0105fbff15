"""Trains a Keras network with ``fit``, with the batch split over the devices.

KERAS_BACKEND=jax JAX_NUM_CPU_DEVICES=4 python examples/keras_data_parallel.py
"""

import keras

from flax_xla_ops.keras import layers  # was: from keras import layers
from flax_xla_ops.training.data import fashion_mnist_sample


def network() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Rescaling(1 / 127.5, offset=-1),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.SeparableConv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def main(epochs: int = 5) -> list[float]:
    images, labels = next(fashion_mnist_sample().train.batches(3968, seed=0))
    keras.utils.set_random_seed(0)
    with keras.distribution.DataParallel().scope():
        model = network()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
        # XLA can deadlock if many steps queue up on more CPU devices than there are cores.
        wait = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: float(logs["loss"])
        )
        history = model.fit(images, labels, batch_size=64, epochs=epochs, callbacks=[wait]).history
    return history["loss"]


if __name__ == "__main__":
    main()
