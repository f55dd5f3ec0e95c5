"""Reads and writes GGUF files."""

INTERFACE_VERSION = 1
