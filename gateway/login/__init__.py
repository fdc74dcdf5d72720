"""Signing in to a server that wants OAuth (2026-07-28, basic/authorization).

A *sign-in* is the tokens that the gateway holds for one URL. Its *record* is a file that all of a user's
processes share. An *attempt* is one visit to the authorization server's page, which any of them can finish.
"""

from typing import Any

from gateway.settings.models import CannotRun

Json = dict[str, Any]


class SignInFailed(CannotRun):
    """No token could be had. The message is fit for a client: it holds no secret."""


class RenewalRefused(SignInFailed):
    """The issuer gives no new token, without saying that the sign-in has ended. A new one may help."""
