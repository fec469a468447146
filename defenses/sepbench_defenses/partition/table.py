"""A sparse table of cells."""

import numpy as np

from sepbench_defenses.partition.arrays import Ints

ABSENT = -1


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct rows of `keys`, and each row's place among them."""
    if len(keys) < 2:
        return keys, np.zeros(len(keys), dtype=np.int64)
    whole = np.ascontiguousarray(keys).view(f"V{8 * keys.shape[1]}") if keys.shape[1] > 1 else keys
    _, first, place = np.unique(whole.ravel(), return_index=True, return_inverse=True)
    return keys[first], place


class Table:
    """Maps int64 rows to integers, a batch at a time, by open addressing.

    Whole keys are stored and compared, so two cells that share a hash never share an entry.
    """

    def __init__(self, width: int, default: int = ABSENT) -> None:
        self._mixer = np.cumprod(np.full(width, 0x9E3779B97F4A7C15, dtype=np.uint64))
        # Entry 0 stands for every absent key.
        self._keys = np.zeros((16, width), dtype=np.int64)
        self._values = np.full(16, default, dtype=np.int64)
        self._slots = np.zeros(128, dtype=np.int64)
        self._used = 1

    def __len__(self) -> int:
        return self._used - 1

    def get(self, keys: Ints) -> Ints:
        """(n,) values for (n, width) keys; the default for absent ones."""
        slots = self._home(keys)
        entries = self._slots.take(slots)
        clashing = self._clashes(entries, keys)
        while len(clashing):
            slots[clashing] = (slots[clashing] + 1) % len(self._slots)
            entries[clashing] = self._slots[slots[clashing]]
            clashing = clashing[self._clashes(entries[clashing], keys[clashing])]
        return self._values.take(entries)

    def put(self, keys: Ints, values: Ints) -> None:
        """Add keys that are distinct and absent."""
        start, end = self._used, self._used + len(keys)
        growing = end > len(self._keys)
        if growing:
            size = 1 << end.bit_length()
            old, self._keys = self._keys, np.zeros((size, keys.shape[1]), dtype=np.int64)
            self._keys[:start] = old[:start]
            self._values = np.resize(self._values, size)
            self._slots = np.zeros(8 * size, dtype=np.int64)
        self._keys[start:end], self._values[start:end], self._used = keys, values, end
        start = 1 if growing else start
        entries, slots = np.arange(start, end), self._home(self._keys[start:end])
        while len(entries):
            free = self._slots[slots] == 0
            self._slots[slots[free]] = entries[free]
            lost = self._slots[slots] != entries
            entries, slots = entries[lost], (slots[lost] + 1) % len(self._slots)

    def number(self, keys: Ints) -> Ints:
        """Number the keys from 0, remembering those of earlier calls. Needs the default default."""
        numbers = self.get(keys)
        missing = numbers == ABSENT
        fresh, place = distinct(keys[missing])
        numbers[missing] = len(self) + place
        self.put(fresh, len(self) + np.arange(len(fresh)))
        return numbers

    def _home(self, keys: Ints) -> Ints:
        mixed: Ints = keys.view(np.uint64) @ self._mixer
        mixed ^= mixed >> np.uint64(32)
        mixed *= self._mixer[0]
        mixed >>= np.uint64(65 - len(self._slots).bit_length())
        return mixed.view(np.int64)

    def _clashes(self, entries: Ints, keys: Ints) -> Ints:
        """The rows whose slot holds some other key."""
        rows: Ints = np.flatnonzero(self._keys.take(entries, axis=0) != keys) // keys.shape[1]
        keep = entries[rows] > 0
        keep[1:] &= rows[1:] != rows[:-1]
        return rows[keep]
