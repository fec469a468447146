"""Robust training is a defense too. A base model that had it is named for it, and not "undefended"."""

from functools import cache

_NETWORKS = ("linear", "mlp", "cnn")
_RECIPES = {
    "pgd": ("PGD", "adversarially, on the examples that PGD finds"),
    "trades": ("TRADES", "adversarially, with the TRADES loss"),
    "ibp": ("IBP", "to be certified, on interval bounds"),
    "noise": ("noise", "on inputs with Gaussian noise"),
}
_ARCHITECTURES = {"lipnet": ("Lipschitz network", "The base model alone, whose layers bound its Lipschitz constant.")}


@cache
def training_of(defense: str, model: str) -> tuple[str, str] | None:
    """A name and a description, if the row is a built-in model alone and its spec asks for robustness."""
    if defense != "undefended":
        return None
    name, _, params = model.partition(":")
    given = {key.strip(): value for key, _, value in (item.partition("=") for item in params.split(","))}
    recipes = [recipe for key, recipe in _RECIPES.items() if name in _NETWORKS and _is_set(given.get(key, "0"))]
    if not recipes:
        return _ARCHITECTURES.get(name)
    names, manners = (" and ".join(words) for words in zip(*recipes, strict=True))
    return f"{names} training", f"The base model alone, trained {manners}."


def title_of(defense: str, label: str, model: str) -> str:
    """What a row is called: its training, or else its defense's spec."""
    training = training_of(defense, model)
    return training[0] if training else label


def _is_set(value: str) -> bool:
    try:
        return float(value) != 0
    except ValueError:
        return True
