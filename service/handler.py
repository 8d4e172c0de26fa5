"""The one path behind every protocol: admit, decode, validate, batch, run, encode."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from . import metrics
from .errors import Reason, Refusal, as_refusal, device_lost, message_of, overloaded
from .http.bodies import to_json
from .http.exchange import Exchange, Load
from .protocols.calls import Reply
from .protocols.decoding import CODEC_THREADS, INLINE_BODY_BYTES, Decode, Decoder
from .serving.catalog import Catalog
from .serving.memory import FREE_BYTES, Room, trim_heap
from .settings import MIB, Limits

# Below this, handing a reply to a thread would cost more than writing it on the event loop.
INLINE_ENCODING_BYTES = 384 << 10
# Memory is kept this long after a large request, for the next one.
KEPT_SECONDS = 5


def error_reply(error: Exception) -> Reply:
    refusal = as_refusal(error)
    return Reply(to_json({"error": message_of(refusal)}), refusal.status, headers=refusal.headers)


class Handler:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self.catalog, self._limits, self._load = catalog, limits, Load()
        self._room = Room(limits.run_mib * MIB, self._release_now)
        self._decode = Decoder(self._room)
        self._releaser = ThreadPoolExecutor(1, "release")
        self._release_timer: asyncio.TimerHandle | None = None
        self._encoders = ThreadPoolExecutor(CODEC_THREADS, "encode")
        catalog.lost.add_done_callback(lambda _: self._expire_all())

    async def answer(self, route: str, decode: Decode, scope: Scope, receive: Receive) -> Reply:
        exchange = Exchange(scope, receive, self._limits, self._load)
        try:
            reply = await self._answer(decode, exchange)
        except Exception as error:
            reply = error_reply(error)
            # A traceback holds the frames that hold the request, until the next full collection.
            error.__traceback__ = None
        finally:
            exchange.close()
        if exchange.large:
            self._release_later()
        metrics.count_request(exchange.model, route, reply.status, perf_counter() - exchange.began)
        return reply

    async def deliver(self, start: Message, body: bytes, send: Send) -> None:
        await self._load.deliver(start, body, send, self._limits.seconds)

    async def until_loaded(self) -> None:
        """A worker that has just returned makes requests wait, where it could only fail them."""
        try:
            await asyncio.wrap_future(self.catalog.loaded)
        except Exception:
            raise Refusal(
                Reason.UNAVAILABLE, "The models did not load.", retry_after="10"
            ) from None
        if self.catalog.lost.done():
            raise device_lost()

    def _expire_all(self) -> None:
        # On any thread: the event loop's next sweep ends the requests.
        for exchange in list(self._load.exchanges):
            exchange.seconds = 0

    async def _answer(self, decode: Decode, exchange: Exchange) -> Reply:
        exchange.admit()
        job = None
        try:
            async with exchange.deadline:
                body = await exchange.read()
                if not self.catalog.ready:
                    await self.until_loaded()
                exchange.large = len(body) > INLINE_BODY_BYTES
                call, arrays = await self._decode(decode, exchange, body)
                del body
                ticket = call.served.admit(arrays, call.options, call.top)
                exchange.hold(sum([array.nbytes for array in arrays.values()]))
                exchange.large |= ticket.touched > FREE_BYTES
                job = call.served.submit(arrays, call.options, ticket, self._room)
                del arrays
                answer = await job.answer
                if ticket.encoding <= INLINE_ENCODING_BYTES:
                    return call.encode(call, answer)
                job.arrays = {}
                exchange.hold(ticket.answer)
                reply = await self._room.run(
                    ticket.encoding, self._encoders, call.encode, call, answer
                )
                exchange.hold(len(reply.body))
                return reply
        except TimeoutError:
            if job:
                job.abandon()
            if self.catalog.lost.done():
                raise device_lost() from None
            raise _expired(exchange, started=job is not None and job.started) from None

    def _release_now(self) -> None:
        """Give back what earlier requests left behind."""

        def release() -> None:
            for served in self.catalog.models.values():
                served.model.release()
            trim_heap()

        self._releaser.submit(release)

    def _release_later(self) -> None:
        if self._release_timer:
            self._release_timer.cancel()
        loop = asyncio.get_running_loop()
        self._release_timer = loop.call_later(KEPT_SECONDS, self._release_now)


def _expired(exchange: Exchange, *, started: bool) -> Refusal:
    limit = f"{exchange.seconds:g} s"
    if exchange.gone:
        return Refusal(Reason.CALLER_GONE, "The caller has gone.")
    if not exchange.arrived:
        return Refusal(Reason.SLOW_BODY, f"The body did not arrive within {limit}.")
    if not started:
        return overloaded(f"the request's turn did not come within {limit}")
    return Refusal(
        Reason.OUT_OF_TIME, f"The request took more than {limit}. Ask for fewer rows or samples."
    )
