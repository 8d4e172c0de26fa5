"""Map every error to an HTTP status, once, at the edge."""

import logging
import re
import traceback
from collections.abc import Iterable
from enum import Enum

from ..errors import DeviceError, DeviceLostError, InputError, UncertaintyUnavailableError
from ..runtime.engine.failures import RunTooLargeError

logger = logging.getLogger("dropserve")

# Messages quote what the caller sent, which may be megabytes.
MAX_MESSAGE = 2000
_FOLDERS = re.compile(r"(?<![\w/])(?:[A-Za-z]:|[\w.~-]*)(?:[/\\][^\s/\\]+)+[/\\]")


class Reason(Enum):
    """Why a request gets no answer, and the status that says so."""

    BAD_INPUT = 400
    NO_KEY = 401
    NOT_LOCAL = 403
    UNKNOWN = 404
    WRONG_METHOD = 405
    SLOW_BODY = 408
    TOO_LARGE = 413
    WRONG_ENCODING = 415
    # As nginx has it. It shows in the metrics alone.
    CALLER_GONE = 499
    OUR_FAULT = 500
    UNAVAILABLE = 503
    OUT_OF_TIME = 504


class Refusal(Exception):
    """A request that the service itself turns down."""

    def __init__(self, reason: Reason, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status = reason.value
        self.headers = [(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()]


def overloaded(cause: str) -> Refusal:
    return Refusal(
        Reason.UNAVAILABLE,
        f"The server is overloaded: {cause}. Try again shortly.",
        retry_after="1",
    )


def device_lost() -> Refusal:
    message = "This worker lost its device, and is being replaced. Try again shortly."
    return Refusal(Reason.UNAVAILABLE, message, retry_after="1", connection="close")


def too_large(found: str, limit: int | str, flag: str) -> Refusal:
    limit = f"{limit:,}" if isinstance(limit, int) else limit
    return Refusal(
        Reason.TOO_LARGE, f"{found}, and the limit is {limit}. Ask for less, or raise --max-{flag}."
    )


def require_known(given: Iterable[str], known: Iterable[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"Unknown {what} {name[:100]!r}. Known here: {', '.join(known)}.")


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RunTooLargeError):
        return too_large(str(error), f"{error.cap >> 20:,} MiB", "run-mib")
    if isinstance(error, InputError):
        return Refusal(Reason.BAD_INPUT, str(error))
    if isinstance(error, DeviceLostError):
        return device_lost()
    if isinstance(error, UncertaintyUnavailableError):
        # The reason was written at export, and may name the model's source files.
        return Refusal(Reason.BAD_INPUT, _FOLDERS.sub("", str(error)))
    # An error's own text may quote the input, so the log gets its kind and its place alone.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s at\n%s", type(error).__name__, place)
    if isinstance(error, DeviceError | MemoryError):
        message = "The device failed or ran out of memory. Try again, with fewer rows if you can."
        return Refusal(Reason.UNAVAILABLE, message, retry_after="1")
    return Refusal(Reason.OUR_FAULT, "The server failed. Its log says where.")


def message_of(refusal: Refusal) -> str:
    return str(refusal)[:MAX_MESSAGE].encode(errors="replace").decode()
