"""LEGACY: the roots that a legacy `command` may learn.

Such a server may take roots as permission: server-filesystem replaces its own folders with them.
"""

import logging
import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from msgspec.structs import replace

from adapters.legacy.reshape.payloads import is_object, members
from adapters.legacy.reshape.roots import Root, RootsPolicy
from adapters.legacy.settings import Roots
from gateway.protocol.jsonrpc import NULL, Fields, Message, fields, raw

log = logging.getLogger("eragate")


class RootsFilter:
    """Applies `roots.map` and `roots.allow` to all that a client tells a child."""

    def __init__(self, settings: Roots, is_shared: bool) -> None:
        """`is_shared`: several users may call, so the child learns only roots that the operator allows."""
        self._withholds = is_shared and settings.allow is None
        self._is_idle = not is_shared and settings.allow is None and not settings.map
        self._policy = RootsPolicy(settings)
        # `fallback` is how a policy gives locations back in normal form.
        self._allowed = (
            None if settings.allow is None else RootsPolicy(Roots(fallback=settings.allow)).fallback
        )

    def initialize_params(self, params: Fields) -> Fields:
        declared = params.get("capabilities", NULL)
        if not self._withholds or not is_object(declared):
            return params
        kept = {name: value for name, value in members(declared).items() if name != "roots"}
        return {**params, "capabilities": raw(kept)}

    def passed(self, message: Message) -> Message | None:
        """A notification or response as the child may get it.

        An answer is known by its shape, not by its id: a server may take "1" for 1, or `Roots` for `roots`.
        """
        if self._withholds and message.method == "notifications/roots/list_changed":
            return None
        if self._is_idle or not any(name.casefold() == "roots" for name in message.result or ()):
            return message
        admitted = [] if self._withholds else self._policy.admit(message.result or {})
        return replace(message, result=fields(roots=[root for root in admitted if self._stays_inside(root)]))

    def _stays_inside(self, root: Root) -> bool:
        """Whether a root is within `roots.allow` even after symbolic links, which the child will follow."""
        real = _real_path(root)
        if self._allowed is None or any(real.is_relative_to(_real_path(each)) for each in self._allowed):
            return True
        log.info("A client's root was left out: a symbolic link leads it outside roots.allow")
        return False


def _real_path(root: Root) -> Path:
    return Path(os.path.realpath(url2pathname(urlsplit(root.uri).path)))
