"""The base model with no defense."""

import sepbench


@sepbench.defense("undefended", default=True)
def undefended(setting: sepbench.Setting) -> sepbench.Classifier:
    """The base model as it is.

    The verifiers prove what they can about it, and a model that brings its own certificate keeps it.
    """
    return setting.base
