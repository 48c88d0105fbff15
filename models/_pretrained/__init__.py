"""Loads pretrained weights from PyTorch checkpoints."""
