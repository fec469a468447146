"""What the competition's tools answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, TypeAlias

Word: TypeAlias = Literal["unsat", "sat", "timeout", "unknown"]


@dataclass(frozen=True)
class Answer:
    word: Word
    inputs: Sequence[float] = ()
    """Of the counterexample, after `sat`."""
    outputs: Sequence[float] = ()
    reason: str = ""
    """Why the answer is `unknown`, or why an `unsat` has no proof though one was asked for."""
    proof: bytes | None = None

    @property
    def text(self) -> str:
        """The result file. Numbers have no exponent, and read back as exactly the same."""
        named = (("X", self.inputs), ("Y", self.outputs))
        pairs = [
            f"({letter}_{at} {Decimal(repr(value)):f})" for letter, values in named for at, value in enumerate(values)
        ]
        return f"{self.word}\n" + ("({})\n".format("\n ".join(pairs)) if pairs else "")
