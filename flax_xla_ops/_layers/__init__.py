"""What the layers do, written once for NNX and Linen, whose options have the same names."""
