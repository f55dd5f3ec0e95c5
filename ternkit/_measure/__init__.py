"""Measuring a model: its perplexity, its speed, and what each of its ops computes."""
