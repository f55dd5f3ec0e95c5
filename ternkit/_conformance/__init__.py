"""The cases of `ternkit.conformance`."""

from ternkit._conformance import models, products, rows, training

CASES = products.CASES | rows.CASES | models.CASES | training.CASES
