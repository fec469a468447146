"""A small network for each operator that is read, from three inputs to three scores."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from support.networks import Net

SEEN = torch.ones(4, 4, dtype=torch.bool).tril()
PADDING = torch.tensor([[False, False, True, False]])


def around(function, *layers, shape=(4, 4), width=16):
    """`function(h, *layers)` between two linear layers. It gets a tensor of `shape`, and gives `width` numbers."""

    def forward(f, x):
        return f[1](function(f[0](x).reshape(-1, *shape), *list(f)[2:]).flatten(1))

    return lambda: Net(forward, nn.Linear(3, math.prod(shape)), nn.Linear(width, 3), *(make() for make in layers))


def layer(make, **sizes):
    return around(lambda h, f: f(h), make, **sizes)


def recurrent(kind, width=16, **options):
    return around(lambda h, f: f(h)[0], lambda: kind(4, 4, batch_first=True, **options), width=width)


def encoder(call=lambda h, f: f(h), **options):
    return around(call, lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options))


def heads(**masks):
    def call(h, f):
        padding = {"key_padding_mask": PADDING.expand(len(h), -1)} if masks.get("padding") else {}
        return f(h, h, h, attn_mask=masks.get("mask"), **padding)[0]

    return around(call, lambda: nn.MultiheadAttention(4, 2, batch_first=True))


def additive(fill):
    return torch.zeros(4, 4).masked_fill(~SEEN, fill)


def cells(h, lstm, gru, plain):
    first = lstm(h[:, 1], lstm(h[:, 0]))[0]
    return torch.cat([first, gru(h[:, 2], first), plain(h[:, 3])], 1)


def from_a_learned_state(h, f, state):
    return f(h.transpose(0, 1), state.bias.expand(1, len(h), 4).contiguous())[1][0]


FUNCTIONS = {
    "gelu": F.gelu,
    "gelu-tanh": lambda h: F.gelu(h, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "elu": lambda h: F.elu(h, 0.7) + F.selu(h) - F.celu(h, 2),
    "softplus": lambda h: F.softplus(h) + F.softplus(h, 3, 10) + F.logsigmoid(h),
    "hard": lambda h: F.hardswish(3 * h) + F.hardsigmoid(3 * h),
    "shrink": lambda h: F.softshrink(h) + F.hardshrink(h) + F.tanhshrink(h) + F.softsign(h) + F.threshold(h, 0.1, 2),
    "exp": lambda h: h.exp() - h.expm1() / 2 + h.exp2() + 3**h + h.sinh() - h.cosh(),
    "log": lambda h: (h.abs() + 0.1).log() + h.square().log1p() + (h.exp() + 1).log2(),
    "sine": lambda h: (3 * h).sin() + (2 * h).cos() + h.tanh().tan(),
    "erf": lambda h: h.erf() + h.erfc() / 2 + h.atan() + h.asinh(),
    "sign": lambda h: h.sign(),
    "rounding": lambda h: (2 * h).round() + h.floor() - h.ceil() + (2 * h).trunc() + h.round(decimals=1),
    "powers": lambda h: h * h + h**3 + h.relu().sqrt() + (h**2 + 1).rsqrt() + (h.abs() + 1) ** 1.5,
    "product": lambda h: h * h.flip(1),
    "outer product": lambda h: h[:, :1] * h[:, :, :1] + h.mean(2, keepdim=True).sigmoid() * h,
    "quotient": lambda h: h / (h.flip(2).abs() + 0.5) + 1 / (h.square() + 1),
    "glu": lambda h: F.glu(torch.cat([h, h.flip(1)], 2)),
    "matrix product": lambda h: h @ h.mT + torch.einsum("bij,bik->bjk", h, h.relu()),
    "softmax": lambda h: 4 * h.softmax(1) + h.log_softmax(2),
    "masked softmax": lambda h: (h.masked_fill(~SEEN, -math.inf) / 2).softmax(2) @ h,
    "finite masks": lambda h: ((h + additive(-1e9)).softmax(2) + h.masked_fill(~SEEN, -1e20).softmax(2)) @ h,
    "least float mask": lambda h: (h + additive(torch.finfo().min)).softmax(2) @ h,
    "attention": lambda h: F.scaled_dot_product_attention(h, h.flip(1), h),
    "causal attention": lambda h: F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True, scale=0.8),
    "masked attention": lambda h: F.scaled_dot_product_attention(h, h, h, SEEN.tril(-1)),
    "added mask": lambda h: F.scaled_dot_product_attention(h, h, h, additive(-math.inf) + torch.eye(4)),
    "where": lambda h: torch.where(SEEN, h, h.relu()) + torch.where(SEEN, 0.5, h) + h.masked_fill(SEEN.T, 2),
    "masked maximum": lambda h: h + h.where(SEEN, -1e20).amax(2, True) + h.where(SEEN, 1e20).amin(2, True),
    "huge clamp": lambda h: h.clamp(-1e20, 1e12) + h.clamp(-1e9, 0.2) + h.clamp(max=math.inf),
    "huge padding": lambda h: F.max_pool1d(F.pad(h, (1, 1), value=-1e20), 3, 1),
    "variance": lambda h: (h - h.mean(2, True)) / (h.std((1, 2), keepdim=True) + 1) + h.var(1, keepdim=True),
    "normalize": lambda h: F.normalize(h + 2, dim=2) + h.norm(1, 1, True) + h.cumsum(1),
    "float64": lambda h: (h.double().tanh() * 3).float(),
}
IMAGE = {"shape": (2, 2, 3)}
ARCHITECTURES = {
    **{name: around(function) for name, function in FUNCTIONS.items()},
    "layer norm": layer(lambda: nn.LayerNorm((4, 4))),
    "group norm": layer(lambda: nn.GroupNorm(2, 4)),
    "instance norm": layer(lambda: nn.InstanceNorm1d(2, affine=True), shape=(2, 8)),
    "rms norm": layer(lambda: nn.RMSNorm(8), shape=(2, 8)),
    "lstm": recurrent(nn.LSTM),
    "deep lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True, proj_size=2, bias=False),
    "gru": recurrent(nn.GRU, 32, bidirectional=True),
    "rnn": recurrent(nn.RNN, num_layers=2),
    "relu rnn": recurrent(nn.RNN, nonlinearity="relu"),
    "learned state": around(from_a_learned_state, lambda: nn.GRU(4, 4), lambda: nn.Linear(1, 4), width=4),
    "cells": around(cells, *(lambda k=k: k(4, 4) for k in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)), width=12),
    "heads": heads(),
    "masked heads": heads(mask=~SEEN, padding=True),
    "heads with an added mask": heads(mask=additive(-math.inf) + torch.eye(4)),
    "encoder": encoder(),
    "encoder, norm first": encoder(norm_first=True, activation="gelu"),
    "causal encoder": encoder(lambda h, f: f(h, additive(-math.inf), is_causal=True)),
    "padded encoder": encoder(lambda h, f: f(h, src_key_padding_mask=PADDING.expand(len(h), -1))),
    "decoder": around(lambda h, f: f(h, h.flip(1)), lambda: nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)),
    "transposed": layer(lambda: nn.ConvTranspose2d(2, 2, (2, 3), 2, 1, 1, 2, dilation=(1, 2)), **IMAGE, width=48),
    "transposed signal": layer(lambda: nn.ConvTranspose1d(4, 2, 3, 2, 3), width=6),
    "bilinear": layer(lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), **IMAGE, width=30),
    "bicubic": layer(lambda: nn.Upsample((3, 4), mode="bicubic", align_corners=True), **IMAGE, width=24),
    "linear upsampling": layer(lambda: nn.Upsample(scale_factor=2, mode="linear"), width=32),
}


def architecture(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = ARCHITECTURES[name]().eval().requires_grad_(False)
        for weight in module.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return module
