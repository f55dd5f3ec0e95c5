"""Tensors: their precisions, their packed formats, and the quantisers that convert between them."""
