"""The memory that a worker's large steps share: each waits here until there is enough for it."""

import asyncio
import ctypes
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..settings import MIB

# A smaller step does not ask. Each thread runs one at a time, and there are few threads.
FREE_BYTES = 64 * MIB


class Room:
    """First come, first served. It belongs to the event loop."""

    def __init__(self, capacity: int, on_crowding: Callable[[], object] | None = None) -> None:
        """`on_crowding` is called whenever a step leaves the room more than half full."""
        self._on_crowding = on_crowding
        self._capacity = self._free = capacity
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def take_now(self, size: int) -> bool:
        """A step that needs more than there is takes it all."""
        size = min(size, self._capacity)
        if size and (self._waiting or size > self._free):
            return False
        self._grant(size)
        return True

    async def take(self, size: int) -> None:
        if self.take_now(size):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((min(size, self._capacity), turn))
        try:
            await turn
        except asyncio.CancelledError:
            # Its turn may have come in the same moment.
            self.give(0 if turn.cancelled() else size)
            raise

    def give(self, size: int) -> None:
        self._free += min(size, self._capacity)
        while self._waiting:
            wanted, turn = self._waiting[0]
            if not turn.cancelled():
                if wanted > self._free:
                    return
                self._grant(wanted)
                turn.set_result(None)
            self._waiting.popleft()

    async def run[Result](
        self, size: int, pool: ThreadPoolExecutor, work: Callable[..., Result], *args: Any
    ) -> Result:
        """Do `work` in the pool. It keeps its memory until it ends, even if its caller has gone."""
        loop = asyncio.get_running_loop()
        if size <= FREE_BYTES:
            return await loop.run_in_executor(pool, work, *args)
        await self.take(size)
        running = pool.submit(work, *args)
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(self.give, size))
        return await asyncio.wrap_future(running)

    def _grant(self, size: int) -> None:
        self._free -= size
        if size and self._free < self._capacity / 2 and self._on_crowding:
            self._on_crowding()


def trim_heap() -> None:
    """Pillow keeps freed blocks, and glibc the free pages between those in use, until asked."""
    if pillow := sys.modules.get("PIL.Image"):
        pillow.core.clear_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
