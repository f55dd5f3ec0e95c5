"""Reads and writes ONNX files."""

INTERFACE_VERSION = 1
