"""Records one source of readings in the background, all through the check.

Each source has a process of its own, and writes to a file as it goes. So a source that hangs or
crashes keeps what it has recorded, and the others go on.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Callable, Generic, Iterator, TypeVar

from .child import CheckError, Child
from .plan import PATIENCE_SECONDS

Row = TypeVar("Row")


class Recorder(Generic[Row]):
    def __init__(
        self, name: str, source: Callable[[], Iterator[Row]], row_type: Callable[..., Row]
    ) -> None:
        self.name = name
        self.rows: list[Row] = []
        self.failure: str | None = None
        self.child: Child | None = None
        self._source = source
        self._row_type = row_type
        self._path = Path()
        self._bytes_read = 0
        self._has_ended = False
        self._last_row_time = 0.0

    def start(self, folder: Path) -> None:
        self._path = folder / f"{self.name}.jsonl"
        self._path.touch()
        self._last_row_time = time.monotonic()
        self.child = Child(f"The {self.name} recorder", lambda _: self._record())

    def _record(self) -> None:
        with self._path.open("a", buffering=1) as file:
            for row in self._source():
                file.write(json.dumps([time.monotonic(), row]) + "\n")

    def update(self) -> None:
        """Reads the new rows, and notices if the recorder has died or hung."""
        if not self.child or self._has_ended:
            return
        has_exited, now = self.child.has_message(), time.monotonic()
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            new = file.read()
        # The last line may be half written.
        for line in new.split(b"\n")[:-1]:
            self._bytes_read += len(line) + 1
            self._last_row_time, row = json.loads(line)
            self.rows.append(self._row_type(*row))
        if has_exited:
            self._has_ended = True
            try:
                self.child.receive(0)
            except CheckError as error:
                self.failure = str(error)
        elif now - self._last_row_time > PATIENCE_SECONDS:
            self._has_ended = True
            self.failure = self.child.describe_hang()

    def has_caught_up(self, moment: float) -> bool:
        """True if it has a row from after that moment, or will give no more."""
        self.update()
        return not self.child or self._has_ended or self._last_row_time > moment

    def finish(self) -> None:
        """Takes the last rows. The caller stops the child."""
        self.update()
        self._has_ended = True

    def complete_rows(self) -> list[Row]:
        """Raises the recorder's failure, if it had one."""
        if self.failure:
            raise CheckError(self.failure)
        return self.rows
