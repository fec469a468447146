"""The first layers of a torch module. They are known by their exact types; nothing is guessed."""

from collections.abc import Iterator

from torch import Tensor, nn

RESHAPING = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout)


class Pack(nn.Module):
    """Images as flat rows with the channels last, the order in which small convolutions are fastest."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(1)


class Unpack(nn.Module):
    """Undoes `Pack` for images of this `shape`, without a copy."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return x.view(len(x), *self.shape[1:], self.shape[0]).movedim(-1, 1)


def leaves(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that `module` applies in turn: itself, unless it is a plain `nn.Sequential`."""
    if is_plain(module, (nn.Sequential,)):
        assert isinstance(module, nn.Sequential)
        for child in module:
            yield from leaves(child)
    else:
        yield module


def is_plain(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether `module` acts as one of `types` in evaluation mode: no subclass, hook, patch or quantised weight."""
    altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    ordinary = all(type(weight) is nn.Parameter for weight in module.parameters(recurse=False))
    return type(module) in types and ordinary and not altered and not (module.training and type(module) is nn.Dropout)
