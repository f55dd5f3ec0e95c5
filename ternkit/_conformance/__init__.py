"""The cases of `ternkit.conformance`."""

from ternkit._conformance import models, products, rows, training, windows

CASES = products.CASES | rows.CASES | windows.CASES | models.CASES | training.CASES
