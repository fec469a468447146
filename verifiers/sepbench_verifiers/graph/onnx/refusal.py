"""How the ONNX reader turns down what it does not implement."""


class Untranslatable(Exception):
    """The message says why, as a clause."""


def only(name: str, value: object, *implemented: object) -> None:
    """Refuse any other value of the attribute `name`."""
    if value not in implemented:
        raise Untranslatable(f"{name}={value} is not implemented")
