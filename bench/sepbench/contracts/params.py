"""Annotations for plugin parameters. Any other type that pydantic can read from text works too.

A parameter of type `pathlib.Path` must name a file: its contents are part of a record's key, and travel to
workers. A `tuple[X, ...]` is written `a+b+c`.
"""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

Positive: TypeAlias = Annotated[float, Field(gt=0)]
NonNegative: TypeAlias = Annotated[float, Field(ge=0)]
Probability: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Count: TypeAlias = Annotated[int, Field(ge=1)]
Natural: TypeAlias = Annotated[int, Field(ge=0)]
Auto: TypeAlias = Literal["auto"]

NAMES_A_MODEL = "the spec of another model"
ModelSpec: TypeAlias = Annotated[str, NAMES_A_MODEL]
"""The spec of a model to wrap, for `Training.model`. It is checked up front, and trained only once."""
