"""The output file of a batch, which is also the record of how far it has got."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sash.errors import SashError
from sash.files.atomic import replacing
from sash.server.batch import ID_PREFIX
from sash.server.body import Json

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class Results:
    """Opening it keeps the answers that it has, and drops the errors, to be tried again."""

    def __init__(self, path: Path, ids: Sequence[str]) -> None:
        self._path, self._ids = path, ids
        self._lines: dict[str, bytes] = {}
        with self._refusing():
            *whole, rest = (path.read_bytes() if path.is_file() else b"").split(b"\n")
        # A kill may have cut the last line short.
        is_cut = rest.startswith(_LINE_START) or _LINE_START.startswith(rest)
        known = set(ids)
        for line in filter(bytes.strip, whole if is_cut else [*whole, rest]):
            id, failed = self._read(line)
            if not failed:
                if id not in known:
                    raise SashError(
                        f"{path} has answers to other requests, or from another model or setting; "
                        "delete it, or give another --output"
                    )
                self._lines[id] = line + b"\n"
        self.finish()

    def __contains__(self, id: str) -> bool:
        return id in self._lines

    def add(self, result: Json) -> None:
        line = self._lines[result["id"]] = f"{json.dumps(result)}\n".encode()
        with self._refusing(), self._path.open("ab") as file:
            file.write(line)

    def finish(self) -> None:
        """Puts the lines in the order of the requests."""
        with self._refusing(), replacing(self._path) as partial, partial.open("wb") as file:
            file.writelines(self._lines[id] for id in self._ids if id in self._lines)
            if self._path.exists():
                shutil.copymode(self._path, partial)

    def _read(self, line: bytes) -> tuple[str, bool]:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            if (id := str((result := json.loads(line))["id"])).startswith(ID_PREFIX):
                return id, bool(result["error"])
        raise SashError(f"{self._path} holds something other than results; give another --output")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SashError(f"cannot keep the results in {self._path}: {error}") from error
