"""`python -m sepbench_checker PROOF NET.onnx PROPERTY.vnnlib` exits 0 if it holds, 1 if not, and 2 on bad input."""

import sys
from pathlib import Path

from sepbench_checker.files import NotReplayable, Rejected, Unreadable, read_file
from sepbench_checker.replay import ARITHMETIC, replay_property


def verdict(proof: Path, network: Path, stated: Path) -> tuple[int, str]:
    try:
        replay_property(*map(read_file, (proof, network, stated)))
    except Rejected as fault:
        return 1, f"rejected: {fault}."
    except NotReplayable as fault:
        return 1, f"not replayable: {fault}."
    except Unreadable as fault:
        return 2, f"error: {fault}."
    return 0, f"holds: the property has no counterexample, in {ARITHMETIC}."


def main(arguments: list[str]) -> int:
    code, text = verdict(*map(Path, arguments)) if len(arguments) == 3 else (2, str(__doc__))
    print(text, file=sys.stderr if code == 2 else sys.stdout)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
