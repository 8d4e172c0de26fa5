"""What the readers of text files share."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ...errors import InputError

CHUNK_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 27


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "utf-8"

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Line endings stay as they are, and a byte order mark is passed over."""
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"There is no text encoding named {self.encoding!r}.") from None
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, "rt", encoding=self.encoding, newline="") as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.encoding.upper()} text. Save it as UTF-8, or name its "
                "encoding, as in --encoding windows-1252 or --encoding utf-16."
            ) from None

    def lines(self, file: TextIO) -> Iterator[str]:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{self.path} has a line of {MAX_LINE_CHARACTERS:,} characters or more. Save "
                    "rows of that size as .npz or .parquet."
                )
            yield line
