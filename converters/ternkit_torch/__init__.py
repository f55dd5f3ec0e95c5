"""Packed models as PyTorch modules."""

INTERFACE_VERSION = 1
