"""Networks: layers that emit a program, and one module for each architecture."""
