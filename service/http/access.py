"""Who may call: anyone on loopback, anyone with the key, or anyone if the owner says so."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from functools import lru_cache

from starlette.types import Scope

from ..errors import Reason, Refusal
from ..settings import API_KEY_VARIABLE


@dataclass(frozen=True)
class Access:
    key: str | None = field(repr=False)
    allow_unauthenticated: bool

    def refusal(self, scope: Scope) -> Refusal | None:
        if self.key is not None:
            if _offers(scope, self.key):
                return None
            message = "This server needs its API key: send the header `Authorization: Bearer KEY`."
            return Refusal(Reason.NO_KEY, message, www_authenticate="Bearer")
        # BentoML's launcher binds every address, so the rule goes by the one that was called.
        # Unlike the caller's own address, no header can change it.
        if self.allow_unauthenticated or _is_local((scope.get("server") or ("",))[0]):
            return None
        return Refusal(
            Reason.NOT_LOCAL,
            "This server has no API key, so it answers on loopback alone. Its owner can set "
            f"{API_KEY_VARIABLE}, or give create_service api_key or allow_unauthenticated=True.",
        )


@lru_cache(64)
def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A Unix socket, or a client in this process.
        return True


def _offers(scope: Scope, key: str) -> bool:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = [
        headers.get(b"x-api-key", b""),
        token.strip() if scheme.lower() == b"bearer" else b"",
    ]
    return any(hmac.compare_digest(candidate, key.encode()) for candidate in offered)
