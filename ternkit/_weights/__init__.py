"""A whole model's weights: as they were read, in other precisions, and as latents for training."""

from ternkit._weights.conversion import Conversion
from ternkit._weights.latents import conversion_to, trainable
from ternkit._weights.source import Source, Text, as_stored, digest_of
from ternkit._weights.synthetic import random_matrix, random_weights, relative_difference
