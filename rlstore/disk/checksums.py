"""The CRC-32 of a file, computed on other threads while this one does the I/O."""

import zlib
from collections import deque
from contextlib import ExitStack, closing, suppress
from functools import lru_cache, partial

from rlstore.disk.progress import Progress
from rlstore.disk.streams import CHUNK_BYTES
from rlstore.threads import Task, TaskThread

THREADS = 3  # one sums at a third of the speed at which the page cache is read
_POLYNOMIAL = 0xEDB88320  # as in a CRC, the highest bit is the coefficient of x⁰


class Checksums(ExitStack):
    """Computes the CRC-32 of one file after another, from pieces, and shows the progress.

    Pieces are summed on other threads, so a piece must not change until `result` has been called.
    """

    def __init__(self, action: str, total: int) -> None:
        super().__init__()
        self._progress = self.enter_context(closing(Progress(action, total)))
        self._threads: deque[TaskThread] = deque()
        self._value = 0
        self._pending: deque[tuple[Task[int], int]] = deque()

    def start(self, header: bytes) -> None:
        self.result()
        self._value = zlib.crc32(header)

    def add(self, piece: memoryview, last: bool = False) -> None:
        """Sum the next piece. `last` says that the caller would only wait for the result."""
        self._progress.advance(len(piece))
        if len(piece) >= CHUNK_BYTES // 4 and not last:
            self._collect(THREADS - 1)
            with suppress(RuntimeError):  # an exiting interpreter starts no threads
                if len(self._threads) < THREADS:
                    self._threads.appendleft(self.enter_context(closing(TaskThread("checksum"))))
                self._threads[0].submit(task := Task(partial(zlib.crc32, piece)))
                self._threads.rotate(-1)
                self._pending.append((task, len(piece)))
                return
        if self._pending:
            own = zlib.crc32(piece)
            self._value = _joined(self.result(), own, len(piece))
        else:
            self._value = zlib.crc32(piece, self._value)

    def result(self) -> int:
        self._collect(0)
        return self._value

    def _collect(self, left: int) -> None:
        while len(self._pending) > left:
            task, size = self._pending.popleft()
            task.wait()
            self._value = _joined(self._value, task.result(), size)


def _joined(first: int, second: int, size: int) -> int:
    """crc(a + b) = crc(a) · x^(bits of b) + crc(b), where b has `size` bytes."""
    return _product(first, _power_of_x(8 * size)) ^ second


def _product(a: int, b: int) -> int:
    """That of two polynomials over GF(2), modulo the CRC's."""
    total = 0
    for bit in reversed(range(32)):
        total ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return total


@lru_cache(maxsize=256)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << 31 - exponent
    return _product(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))
