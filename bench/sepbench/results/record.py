"""One job's record: its header and its per-point arrays."""

from dataclasses import dataclass, field
from mmap import mmap

from sepbench.results.archive import Arrays, Damaged, NewerFormat, pack, unpack
from sepbench.results.header import Header
from sepbench.results.migration import migrated


@dataclass(frozen=True)
class Record:
    """docs/formats.md lists the arrays."""

    header: Header
    arrays: Arrays = field(default_factory=dict)

    def encode(self) -> bytes:
        return pack(self.header.model_dump_json().encode(), self.arrays)

    @classmethod
    def decode(cls, data: bytes | mmap, name: str) -> "Record":
        """Raises `Damaged` or `NewerFormat`, with `name` in the message."""
        try:
            fields, arrays = migrated(*unpack(data, name))
            return cls(Header.model_validate(fields), arrays)
        except NewerFormat:
            raise
        except Exception as error:  # zipfile, zlib, numpy, json and pydantic each have their own.
            raise Damaged(f"{name} is damaged: {str(error).partition('.')[0][:120]}") from None
