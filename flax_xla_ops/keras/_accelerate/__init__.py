"""``accelerate``: rebuilds a Keras model on our layers."""
