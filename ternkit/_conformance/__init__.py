"""The cases of `ternkit.conformance`."""

from ternkit._conformance import models, products, rows

CASES = products.CASES | rows.CASES | models.CASES
