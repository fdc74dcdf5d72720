"""Whom a token says that it is for, where only the server verifies tokens."""

from contextlib import suppress
from hashlib import sha256

from gateway.front.auth.gate import BEARER
from gateway.upstream.seam import Caller


def subject_of(caller: Caller) -> str:
    """A digest of what a refreshed token leaves the same: a JWT's issuer and subject, and `forward_headers`.

    It is the caller's own claim. So a difference proves a stranger, while agreement needs the server's proof.
    """
    return _jwt_subject(caller) + caller.forwarded


def is_same_user(one: Caller, other: Caller) -> bool:
    """Whether two callers of one session are known to be one user. Two tokens that are no JWTs are not."""
    if one.owner == other.owner:
        return True
    return bool(_jwt_subject(one)) and subject_of(one) == subject_of(other)


def names_a_user(caller: Caller) -> bool:
    return bool(_jwt_subject(caller))


def _jwt_subject(caller: Caller) -> str:
    token = (caller.authorization or "").removeprefix(BEARER)
    if caller.principal is not None or token.count(".") != 2:
        return ""
    import jwt

    with suppress(jwt.PyJWTError, RecursionError):
        claims = jwt.decode(token, options={"verify_signature": False})
        if claims.get("sub") is not None:
            return sha256(ascii([claims.get("iss"), claims["sub"]]).encode()).hexdigest()
    return ""
