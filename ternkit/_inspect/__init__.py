"""`ternkit inspect`: what a model holds, and what other ways of rounding would make of it."""
