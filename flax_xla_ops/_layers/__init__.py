"""Framework-free layer logic that the NNX, Linen and Keras layers share."""
