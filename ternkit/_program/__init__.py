"""Programs: the ops, the builder that layers emit them into, and what a backend must do to run them."""
