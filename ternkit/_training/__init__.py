"""Quantisation-aware training. See docs/training.md."""
