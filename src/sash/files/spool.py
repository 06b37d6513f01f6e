"""A record that grows with a reply, and must not make an endless one grow in memory."""

from tempfile import SpooledTemporaryFile

MEMORY_BYTES = 1 << 20


class Spool:
    """Bytes that are only appended. Past `MEMORY_BYTES` they move to a file that has no name."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115 (closed with this object)
        self.size = 0

    def write(self, data: bytes) -> None:
        self._file.seek(self.size)
        self.size += self._file.write(data)

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def __del__(self) -> None:
        self._file.close()
