"""The machine and the libraries behind a result."""

import os
import platform
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "foolbox", "clarabel")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def hardware(device: str = "cpu") -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    text = f"{named[1] if named else platform.machine()}, {cores()} cores, {memory:.0f} GiB, {platform.system()}"
    if device.startswith("cuda"):
        import torch

        text += f", {torch.cuda.get_device_name(device)}"
    return text


@cache
def libraries() -> str:
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in LIBRARIES)])
