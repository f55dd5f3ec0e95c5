"""The gradients that ternkit computes, for comparing with PyTorch's."""

import numpy as np

from ternkit._training.data.examples import sequences
from ternkit._training.gradients import gradient_of
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Trainer


def our_gradients(model, batch):
    optimizer = Optimizer(model._runtime.source, Options())
    loss = Trainer(model._runtime, optimizer, Options()).gradients([batch])
    model._runtime.backend.fetch(optimizer.state.values())
    return loss, {name: optimizer.state[gradient_of(name)].data for name in optimizer.parameters}


def text_batch(ids):
    return sequences([(row.astype(np.int32), np.ones(len(row))) for row in ids.numpy()])
