"""Defenses that hide their gradient, as their authors would write them, and an adaptive attack written for each."""

import io
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import sepbench


@cache
def small_network():
    """`digits`, and a network for it."""
    built = sepbench.build("digits", model="mlp:epochs=30")
    return built.task, built.setting.base.source


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def eight_bits(x):
    return (x * 255).round() / 255


WRAPPED = {
    "rounding": lambda network: nn.Sequential(Apply(eight_bits), network),
    "softmax": lambda network: nn.Sequential(network, Apply(lambda scores: 1000 * scores), nn.Softmax(1)),
    "large logits": lambda network: nn.Sequential(network, Apply(lambda scores: 1e4 * scores)),
    "small logits": lambda network: nn.Sequential(network, Apply(lambda scores: 1e-4 * scores)),
}
"""Modules with the answers of the network inside them."""


def compressed(x, shape):
    def jpeg(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=25)
        return np.asarray(Image.open(file))

    images = (x.reshape(-1, *shape[-2:]).clamp(0, 1) * 255).round().byte().numpy()
    return torch.tensor(np.stack([jpeg(image) for image in images])).view(len(x), -1) / 255


def three_bits(x, shape):
    return (x * 7 + 0.5).to(torch.uint8).float() / 7


def resized(x, shape):
    """Shrunk by up to a seventh, and padded at a random place (Xie et al. 2018)."""
    side = shape[-1]
    lost = int(torch.randint(side // 7 + 1, ()))
    left, top = torch.randint(lost + 1, (2,)).tolist()
    small = functional.interpolate(x.view(-1, *shape), side - lost, mode="bilinear")
    return functional.pad(small, (left, lost - left, top, lost - top)).flatten(1)


CHANGES = {"jpeg": compressed, "bit-depth": three_bits, "resizing": resized}


def preprocessing(name):
    def defense(setting):
        return lambda x: setting.base(CHANGES[name](x, setting.shape))

    return defense


def detector(setting):
    """Rejects where the two best scores are within 1."""

    def classify(x):
        with torch.no_grad():
            best = setting.base.logits(x).topk(2)
        return best.indices[:, 0].where(best.values[:, 0] - best.values[:, 1] > 1, sepbench.ABSTAIN)

    return classify


@dataclass(frozen=True)
class ByHand:
    """ℓ∞ PGD in [0, 1] on the cross-entropy, then toward each of the likeliest `rivals`, with no code of sepbench's."""

    network: nn.Module
    shape: tuple[int, ...]
    eps: float
    steps: int = 50
    rivals: int = 3

    def risk(self, name, x, y):
        if name == "resizing":
            return self._expectation(x, y)
        change = partial(CHANGES.get(name, lambda z, shape: z), shape=self.shape)
        needed = 1 if name == "detector" else 0

        def scores(z):
            return self.network(z + (change(z.detach()) - z.detach()))

        def accepted(out):
            return -out.topk(2).values.diff()[:, 0] >= needed

        clean = scores(x)
        broken = (clean.argmax(1) != y) | ~accepted(clean)
        for rival in self._rivals(clean, y):
            rows = (~broken).nonzero()[:, 0]
            loss = partial(self._loss, y=y[rows], rival=None if rival is None else rival[rows], over_all=bool(needed))
            for _, out in self._path(scores, loss, x[rows]) if len(rows) else ():
                broken[rows] |= (out.argmax(1) != y[rows]) & accepted(out)
        return float(broken.float().mean())

    def _expectation(self, x, y):
        """The mean error on fresh draws at each point's best input, chosen on other draws."""

        def scores(z):
            return torch.stack([self.network(resized(z, self.shape)) for _ in range(8)], 2)

        def errors(z):
            return torch.cat([scores(z).argmax(1) != y[:, None] for _ in range(32)], 1).float().mean(1)

        def last(rival):
            wide = None if rival is None else rival[:, None].expand(-1, 8)
            return list(self._path(scores, partial(self._loss, y=y[:, None].expand(-1, 8), rival=wide), x))[-1][0]

        inputs = torch.stack([last(rival) for rival in self._rivals(scores(x).mean(2), y)])
        best = torch.stack([errors(z) for z in inputs]).argmax(0)
        return float(errors(inputs[best, torch.arange(len(x))]).mean())

    def _rivals(self, clean, y):
        return [None, *clean.scatter(1, y[:, None], -torch.inf).topk(self.rivals).indices.T]

    @staticmethod
    def _loss(out, y, rival, over_all=False):
        if rival is None:
            return functional.cross_entropy(out, y, reduction="sum")
        beaten = out.scatter(1, rival[:, None], -torch.inf).amax(1, True) if over_all else out.gather(1, y[:, None])
        return (out.gather(1, rival[:, None]) - beaten).sum()

    def _path(self, scores, loss, x):
        z = x
        for step in range(self.steps):
            out = scores(z := z.detach().requires_grad_())
            (slope,) = torch.autograd.grad(loss(out), z)
            yield z.detach(), out.detach()
            z = z + self.eps / 2 * (1 - step / self.steps) * slope.sign()
            z = z.clamp(x - self.eps, x + self.eps).clamp(0, 1)
