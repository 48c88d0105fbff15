"""Our subclasses of Keras's layers."""
