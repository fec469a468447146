"""`sepbench replay`."""

from pathlib import Path

from sepbench.host.errors import InputError
from sepbench.host.plain import plain


def replay_command(paths: list[Path]) -> int:
    try:
        from sepbench_checker.__main__ import main
    except ImportError:
        raise InputError("replay needs the ONNX reader. Install it: pip install 'sepbench[onnx]'") from None
    if len(paths) == 3:
        return main([str(path) for path in paths])
    if len(paths) != 1 or not paths[0].is_dir():
        raise InputError("give a folder that `run` or `prove` wrote, or else PROOF NET.onnx PROPERTY.vnnlib.")
    held, failed, without = (_run if (paths[0] / "records").is_dir() else _list)(paths[0])
    from sepbench_checker.replay import ARITHMETIC

    rest = f" Not replayable, and so not checked: {without:,}." if without else ""
    print(f"{held:,} proofs hold, in {ARITHMETIC}.{f' Failures: {failed:,}.' if failed else ''}{rest}")
    return int(bool(failed) or (bool(without) and not held))


def _list(folder: Path) -> tuple[int, int, int]:
    import time

    from sepbench.proving.lists import read_rows
    from sepbench_checker.__main__ import verdict

    codes = []
    for row in [row for row in read_rows(folder) if row.answer == "unsat"]:
        start, files = time.process_time(), (folder / row.proof, Path(row.onnx), Path(row.vnnlib))
        code, text = verdict(*files) if row.proof else (None, row.reason or "not replayable: no proof was asked for")
        codes.append(code)
        print(plain(f"{row.proof or row.result}: {text.partition(':')[0] if code == 0 else text}"), end=" ")
        print(f"({time.process_time() - start:.2f} s)", flush=True)
    if not codes:
        raise InputError(f"{folder} holds no proofs. Write them with `run --proofs` or `prove --proofs`.")
    return codes.count(0), len(codes) - codes.count(0) - codes.count(None), codes.count(None)


def _run(folder: Path) -> tuple[int, int, int]:
    from sepbench.results.proofs import top_levels
    from sepbench.results.store import Store, current
    from sepbench.verify.arrays import malformed
    from sepbench.verify.replay import from_folder

    contents = Store(folder).read_existing()
    records = [record for record in current(contents.records) if "certified" in record.arrays]
    if not (contents.damaged or any(record.header.job.proofs for record in records)):
        raise InputError(f"{folder} holds no proofs. Repeat its run with --proofs.")
    for message in contents.damaged:
        print(plain(message))
    held, failed, without = 0, len(contents.damaged), 0
    for record in records:
        job, score = record.header.job, record.header.score
        assert score
        if not (faults := list(malformed(record, score))):
            replayed = int(record.arrays["replayed"].sum()) if score.proofs else 0
            faults = list(from_folder(folder, record, score)) if replayed else []
            missing = int((top_levels(record.arrays, job.eps) > 0).sum()) - replayed
        if faults:
            failed += len(faults)
            print(*(plain(f"{job.title}: {fault}") for fault in faults), sep="\n")
            continue
        held, without = held + replayed, without + missing
        rest = f"; {missing:,} not replayable ({score.unreplayed or 'no proofs were asked for'})" if missing else ""
        print(plain(f"{job.title}: {replayed:,} hold{rest}"), flush=True)
    return held, failed, without
