"""One linear rule on images of 1 × 2 × 2, as every kind of model. It is a model file too, with a factory for each."""

import threading
from collections import namedtuple

import numpy as np
import torch
from torch import nn

W = np.array([1.5, 0.5, 0, -0.5], "f4")
STUMP = np.array([0, 1, 0, 0], "f4")
"""The rule of the trees."""
CENTRE = 0.5
Answer = namedtuple("Answer", "features scores")


def layer(sign=1):
    linear = nn.Linear(4, 2)
    linear.weight.data = sign * torch.tensor(np.stack([-W, W]))
    linear.bias.data = -CENTRE * linear.weight.data.sum(1)
    return linear


class Net(nn.Module):
    def __init__(self, how=None, linear=None):
        super().__init__()
        self.how, self.linear, self.drop = how, linear or layer(), nn.Dropout()

    def forward(self, x):
        x = self.drop(x.view(-1, 4))
        return self.linear(x) if self.how is None else self.how(self.linear, x)


class Convolution(nn.Module):
    """It takes images only."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 2, 2)
        self.convolution.weight.data, self.convolution.bias.data = (
            layer().weight.data.view(2, 1, 2, 2),
            layer().bias.data,
        )

    def forward(self, x):
        return self.convolution(x).flatten(1)


class Locked(Net):
    """It can be neither copied nor pickled."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def one_logit():
    return Net(lambda f, x: f(x)[:, 1])


def sigmoid():
    return Net(lambda f, x: f(x)[:, 1:].sigmoid())


def softmax():
    return Net(lambda f, x: f(x).softmax(1))


def pair():
    return Net(lambda f, x: Answer(x, f(x)))


def dictionary():
    return Net(lambda f, x: {"hidden": -f(x), "logits": f(x)})


def squeezed():
    return Net(lambda f, x: f(x).squeeze().log_softmax(1))


def half():
    return Net(linear=layer().half())


def double():
    return Net(linear=layer().double())


def through_numpy():
    return Net(lambda f, x: f(torch.from_numpy(x.numpy())))


def in_place():
    return Net(lambda f, x: f(x.sub_(1).add_(1)).sigmoid().mul_(2))


def normed():
    return Net(linear=nn.utils.weight_norm(layer()))


def rule(x):
    return ((x[:, 0].flatten(1) - CENTRE) @ torch.from_numpy(W) > 0).long()


def numpy_scores(x):
    return (x.reshape(len(x), 4).astype("f8") - CENTRE) @ np.stack([-W, W], 1)
