"""One HTTP request for inference: its body, its share of the worker's memory, and its caller."""

import asyncio
from contextlib import suppress
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from ...errors import InputError
from ..errors import Reason, Refusal, overloaded
from ..settings import MIB, Limits
from .bodies import body_too_large

JSON_LENGTH = b"inference-header-content-length"
SWEEP_SECONDS = 0.02
# A longer reply is sent in pieces of this size, each when the caller has read the last.
PIECE_BYTES = 256 << 10


class Load:
    """What a worker holds. One timer looks after it all, so that a quick request needs none."""

    def __init__(self) -> None:
        self.exchanges: set[Exchange] = set()
        self.held_bytes = 0
        self._sweeper: asyncio.Task[None] | None = None

    def add(self, exchange: Exchange) -> None:
        self.exchanges.add(exchange)
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep())

    async def deliver(self, start: Message, body: bytes, send: Send, seconds: float) -> None:
        """Count a large reply until it is read, and drop it once the caller has stopped reading."""
        self.held_bytes += len(body)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(send(start), seconds)
                for at in range(0, len(body), PIECE_BYTES):
                    piece, more = body[at : at + PIECE_BYTES], at + PIECE_BYTES < len(body)
                    message = {"type": "http.response.body", "body": piece, "more_body": more}
                    await asyncio.wait_for(send(message), seconds)
        finally:
            self.held_bytes -= len(body)

    async def _sweep(self) -> None:
        while self.exchanges:
            await asyncio.sleep(SWEEP_SECONDS)
            now = perf_counter()
            for exchange in self.exchanges:
                exchange.look_after(now)


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, limits: Limits, load: Load) -> None:
        self.scope, self.limits = scope, limits
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.content_type = self.headers.get(b"content-type", b"")
        # The served model's name, once it is known.
        self.model = ""
        self.began, self.seconds = perf_counter(), limits.seconds
        # Expires when time is up or the caller has gone.
        self.deadline = asyncio.Timeout(None)
        self.arrived = self.gone = self.closed = False
        # Whether it may leave memory behind that is worth giving back.
        self.large = False
        self._receive, self._load, self._held = receive, load, 0
        self._watch: asyncio.Task[None] | None = None
        load.add(self)

    def close(self) -> None:
        self.closed = True
        self._load.exchanges.remove(self)
        self._load.held_bytes -= self._held
        if self._watch:
            self._watch.cancel()
            # A cancelled task keeps its frame, and through it this exchange.
            self._watch = None

    def look_after(self, now: float) -> None:
        age = now - self.began
        if self.gone or age > self.seconds:
            if not self.deadline.expired():
                self.deadline.reschedule(0)
        elif self.arrived and self._watch is None and age > SWEEP_SECONDS:
            self._watch = asyncio.create_task(self._await_departure())

    async def _await_departure(self) -> None:
        await self._receive()
        self.gone = True

    def admit(self) -> None:
        """Refuse what the headers alone condemn."""
        if b"pickle" in self.content_type.lower():
            raise Refusal(
                Reason.WRONG_ENCODING,
                "This service never unpickles. Send JSON, a form or binary tensors.",
            )
        if int(self.headers.get(b"content-length", 0)) > self.limits.body_mib * MIB:
            raise body_too_large(self.limits)
        if len(self._load.exchanges) > self.limits.queue:
            raise overloaded(f"it holds {self.limits.queue:,} requests")

    def hold(self, size: int) -> None:
        """Count `size` bytes for this request, in place of its last count."""
        self._load.held_bytes += size - self._held
        self._held = size
        # A request on its own is bounded by the other limits, and would be refused for ever.
        if self._load.held_bytes > max(self.limits.queue_mib * MIB, size):
            raise overloaded(f"it holds {self.limits.queue_mib:,} MiB of requests and replies")

    async def read(self) -> bytes:
        chunks = []
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.gone = True
                raise TimeoutError
            chunks.append(message.get("body", b""))
            size = self._held + len(chunks[-1])
            if size > self.limits.body_mib * MIB:
                raise body_too_large(self.limits)
            self.hold(size)
            if not message.get("more_body"):
                self.arrived = True
                return b"".join(chunks)

    def json_length(self, body: bytes) -> int:
        """How much of the body is JSON. Binary tensors may follow it."""
        if (text := self.headers.get(JSON_LENGTH)) is None:
            return len(body)
        if not (text.isdigit() and len(text) < 20 and int(text) <= len(body)):
            raise InputError("Inference-Header-Content-Length must be a length within the body.")
        return int(text)
