"""From a body to validated arrays: on the event loop where that is quick, or else in a thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...runtime.rows import Arrays
from ..http.bodies import decompress
from ..http.exchange import Exchange
from ..serving.memory import FREE_BYTES, Room
from ..settings import MIB
from .calls import InferenceRequest

type Decode = Callable[[Exchange, bytes], InferenceRequest]

# Below these, handing work to a thread would cost more than doing it on the event loop.
INLINE_JSON_BYTES = 32 << 10
INLINE_BODY_BYTES = 2 * MIB
# Few, because parsed JSON and decoded images are many times the size of their bodies.
CODEC_THREADS = 2
# The most that a byte of JSON becomes while it is parsed, and a byte of any other body.
JSON_GROWTH, BINARY_GROWTH = 20, 4


class Decoder:
    def __init__(self, room: Room) -> None:
        self._room, self._threads = room, ThreadPoolExecutor(CODEC_THREADS, "decode")

    async def __call__(
        self, decode: Decode, exchange: Exchange, body: bytes
    ) -> tuple[InferenceRequest, Arrays]:
        room, threads, limits = self._room, self._threads, exchange.limits
        if encoding := exchange.headers.get(b"content-encoding"):
            size = len(body)
            body = await room.run(0, threads, decompress, body, encoding, limits)
            exchange.hold(size + len(body))

        def begin(call: InferenceRequest | None) -> tuple[InferenceRequest, Arrays | int]:
            """The arrays; or, where making them needs room, how much."""
            call = call or decode(exchange, body)
            need = call.admit_items(limits) if call.raw else 0
            return call, need if need > FREE_BYTES else prepare(call)

        def prepare(call: InferenceRequest) -> Arrays:
            return call.prepare(lambda: exchange.closed)

        text = exchange.json_length(body)
        if len(body) > INLINE_BODY_BYTES or text > INLINE_JSON_BYTES:
            if exchange.content_type.lower().startswith((b"image/", b"multipart/")):
                text = 0
            need = JSON_GROWTH * text + BINARY_GROWTH * (len(body) - text)
            call, made = await room.run(need, threads, begin, None)
        elif (call := decode(exchange, body)).raw:
            call, made = await room.run(0, threads, begin, call)
        else:
            return call, prepare(call)
        if isinstance(made, int):
            exchange.large = True
            made = await room.run(made, threads, prepare, call)
        return call, made
