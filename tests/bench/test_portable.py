import subprocess
import sys

# Libraries choose their way by the platform's name, so they load before anything is taken from them.
WITHOUT_POSIX = """
import builtins, mmap, os, sys
import numpy as np, torch

real = builtins.__import__

def without_posix(name, scope=None, *rest, **more):
    ours = (scope or {}).get("__name__", "").startswith("sepbench")
    if ours and name in ("fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"):
        raise ModuleNotFoundError(name)
    return real(name, scope, *rest, **more)

import filelock, psutil, joblib
builtins.__import__ = without_posix
for name in "sysconf fork killpg setsid getuid sched_getaffinity posix_fallocate pread pwrite mkfifo".split():
    vars(os).pop(name, None)
del mmap.MADV_DONTNEED, mmap.MAP_PRIVATE, mmap.MAP_SHARED

import sepbench

assert all(getattr(sepbench, name) is not None for name in sepbench.__all__) and not sepbench.Registry().broken
big = sepbench.mapped_zeros((3000, 1000))
assert sum(len(big[rows]) for rows in sepbench.blocks(big)) == 3000
x = np.array([[-2.0], [-0.5], [0.5], [2.0]])
given = sepbench.evaluate(lambda x: (x[:, 0] > 0).long(), x, [0, 0, 1, 1], eps=1, attacks="random-search")
built = sepbench.benchmark("iris", eps=0.1, model="linear", attacks="random-search", points=10)
assert not {"sepbench.running.turnstile", "sepbench.running.forkserver"} & set(sys.modules)
print(given.adv_risk[0], built.n[0])
"""


def test_the_python_api_needs_nothing_that_only_posix_has():
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True, check=False)
    assert done.stdout == "0.5 10\n", done.stderr
