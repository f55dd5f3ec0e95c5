"""A whole model's weights: as they were read, in other precisions, and as latents for training."""
