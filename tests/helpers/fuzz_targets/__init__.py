"""One module for each parser that `fuzzing.py` drives. A module has:

seeds(folder)        a list of valid inputs, as bytes
check(data, folder)  reads an input as the product does, and uses the result; it may raise TernkitError alone
mutate(data, rng)   optional: a change that knows the format. `rng` is a `random.Random`
"""
