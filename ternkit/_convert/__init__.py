"""`ternkit convert`: writing a model in another precision or format."""
