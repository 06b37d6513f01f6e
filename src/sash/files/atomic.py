"""Replaces a file whole, or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write, which is moved into place if the block ends well."""
    if (path := path.resolve()).exists() and not path.is_file():
        raise OSError("it is not a regular file")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        yield (partial := Path(folder, "partial"))
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
