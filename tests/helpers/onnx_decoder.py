"""An exported language model in onnxruntime."""

import numpy as np
import onnxruntime


class Decoder:
    """As a user would drive it."""

    def __init__(self, path, batch=1):
        self.session = onnxruntime.InferenceSession(path)
        pasts = self.session.get_inputs()[3:]
        self.cache = {past.name: np.zeros((batch, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts}
        self.mask = np.zeros((batch, 0), np.int64)

    def __call__(self, ids, mask=None):
        ids = np.atleast_2d(ids).astype(np.int64)
        self.mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        positions = (self.mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        logits, *presents = self.session.run(None, feeds | self.cache)
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits


def decode(path, ids):
    """A prompt, then token by token."""
    decoder = Decoder(path)
    return np.concatenate([decoder(part)[0] for part in np.split(ids, range(len(ids) // 2, len(ids)))])
