"""The cases of `ternkit.conformance`."""

from ternkit._conformance import experts, mixers, models, products, rows, training, windows

CASES = products.CASES | rows.CASES | mixers.CASES | experts.CASES | windows.CASES | models.CASES | training.CASES
