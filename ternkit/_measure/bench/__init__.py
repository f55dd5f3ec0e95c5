"""The measurements behind `ternkit bench` and `ternkit layer_bench`."""
