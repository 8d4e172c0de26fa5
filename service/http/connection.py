"""uvicorn's HTTP connection, with the time limits that it lacks, and one write to a reply."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10
HEADER_SECONDS = 30
UNREAD_SECONDS = 60
READ_AHEAD_BYTES = 1 << 20


class HttpConnection(HttpToolsProtocol):
    # None once a request's headers are complete, until its body is.
    _header_bytes: int | None = 0
    _header_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        joined: Any = _JoinedWrites(transport, self.loop)
        super().connection_made(joined)
        self._header_timer = self.loop.call_later(HEADER_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        if self._unread_timer:
            self._unread_timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        # Closing waits for what is unwritten, which a caller that never reads makes for ever.
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()
        super().resume_writing()

    def data_received(self, data: Any) -> None:
        cycle, before = self.cycle, self._header_bytes
        super().data_received(data)
        if before is None or self.cycle is not cycle:
            return
        self._header_bytes = before + len(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers pass the limit of {MAX_HEADER_BYTES:,} bytes.")
        elif self._header_timer is None and (cycle is None or cycle.response_complete):
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # uvicorn stops reading every 64 KiB, which costs a tensor several trips round the loop.
        if len(self.cycle.body) < READ_AHEAD_BYTES and not self.cycle.response_complete:
            self.cycle.body += body
            self.cycle.message_event.set()
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class _JoinedWrites:
    """uvicorn writes a reply's head and body apart: two system calls, and two packets."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held: bytes | None = None
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._held = data
            self._loop.call_soon(self._flush)
        else:
            self._flush(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self, *more: bytes) -> None:
        held, self._held = self._held, None
        if held is not None and not self.is_closing():
            self._transport.writelines((held, *more))
