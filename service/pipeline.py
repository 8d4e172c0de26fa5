"""The one path behind every protocol: admit, decode, validate, batch, run, encode."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from starlette.types import Receive, Scope

from ..runtime.rows import Arrays
from . import metrics
from .bodies import decompress, to_json
from .calls import Call, Reply
from .catalog import Catalog
from .errors import Refusal, as_refusal, device_lost, message_of, overloaded
from .exchange import Exchange, Load
from .settings import MIB, Limits

type Decode = Callable[[Exchange, bytes], Call]

# Below these, handing work to a thread would cost more than doing it on the event loop.
INLINE_JSON_BYTES = 32 << 10
INLINE_BODY_BYTES = 2 * MIB
INLINE_REPLY_VALUES = 16 << 10
# Few, because parsed JSON and decoded images are many times the size of their bodies.
CODEC_THREADS = 2
# As nginx has it. It shows in the metrics alone.
CALLER_GONE = 499


def error_reply(error: Exception) -> Reply:
    refusal = as_refusal(error)
    return Reply(to_json({"error": message_of(refusal)}), refusal.status, headers=refusal.headers)


class Pipeline:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self.catalog, self._limits, self._load = catalog, limits, Load()
        self._decoders = ThreadPoolExecutor(CODEC_THREADS, "decode")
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
        metrics.count_request(exchange.model, route, reply.status, perf_counter() - exchange.began)
        return reply

    async def until_loaded(self) -> None:
        """A worker that has just returned makes requests wait, where it could only fail them."""
        try:
            await asyncio.wrap_future(self.catalog.loaded)
        except Exception:
            raise Refusal(503, "The models did not load.", retry_after="10") from None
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
                call, arrays = await self._decode(decode, exchange, body)
                del body
                exchange.hold(sum([array.nbytes for array in arrays.values()]))
                job, values = call.served.submit(arrays, call.options)
                answer = await job.answer
                if values <= INLINE_REPLY_VALUES:
                    return call.encode(call, answer)
                return await _in_thread(self._encoders, call.encode, call, answer)
        except TimeoutError:
            if self.catalog.lost.done():
                raise device_lost() from None
            raise _expired(exchange, started=job is not None and job.started) from None

    async def _decode(self, decode: Decode, exchange: Exchange, body: bytes) -> tuple[Call, Arrays]:
        encoding = exchange.headers.get(b"content-encoding")

        def prepare(call: Call | None) -> tuple[Call, Arrays]:
            if call is None:
                plain = decompress(body, encoding, self._limits) if encoding else body
                call = decode(exchange, plain)
            return call, call.prepare(self._limits, lambda: exchange.closed)

        if (
            encoding
            or len(body) > INLINE_BODY_BYTES
            or exchange.json_length(body) > INLINE_JSON_BYTES
        ):
            return await _in_thread(self._decoders, prepare, None)
        call = decode(exchange, body)
        return await _in_thread(self._decoders, prepare, call) if call.raw else prepare(call)


def _expired(exchange: Exchange, *, started: bool) -> Refusal:
    limit = f"{exchange.seconds:g} s"
    if exchange.gone:
        return Refusal(CALLER_GONE, "The caller has gone.")
    if not exchange.arrived:
        return Refusal(408, f"The body did not arrive within {limit}.")
    if not started:
        return overloaded(f"the request's turn did not come within {limit}")
    return Refusal(504, f"The request took more than {limit}. Ask for fewer rows or samples.")


async def _in_thread[Result](
    pool: ThreadPoolExecutor, work: Callable[..., Result], *args: Any
) -> Result:
    return await asyncio.get_running_loop().run_in_executor(pool, work, *args)
