"""Loading PyTorch's pretrained weights."""
