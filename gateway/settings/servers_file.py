"""Reads the file in which an MCP client lists its servers (`--servers FILE`), as one upstream a mount."""

import hashlib
import os
import re
import socket
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gateway.settings.client_files.entry import EntryReader
from gateway.settings.client_files.layout import list_servers
from gateway.settings.client_files.limits import Skipped
from gateway.settings.client_files.syntax import read_document
from gateway.settings.client_files.variables import used_in
from gateway.settings.models import RESERVED_NAMES, Address, CannotRun
from gateway.settings.secrets import SECRETS

_ANY_HOST = {"0.0.0.0", "::"}
_LOCALHOST = {"localhost", "127.0.0.1", "::1"}


@dataclass
class ServersFile:
    """What a client's file comes to. `skipped` and `failed` give a reason for each name in the file."""

    # An upstream's keys, by mount name. They may hold secrets.
    servers: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    variables: dict[str, set[str]] = field(default_factory=dict, repr=False)
    """The variables that each entry uses, by mount name."""
    warnings: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def read_servers_file(path: Path, own_addresses: Collection[Address | str] = ()) -> ServersFile:
    """`own_addresses` are where the gateway listens, and its public URL. A bad entry fails alone."""
    document, repeated = read_document(path)
    listing = list_servers(document, Path(os.path.abspath(path)))
    result = ServersFile(warnings=[f"{key!r} is written twice; the last one counts." for key in repeated])
    result.warnings += listing.warnings
    if not listing.entries:
        result.warnings.append(f"{path} lists no servers.")

    SECRETS.note_references(used_in(listing.unserved))
    mounts = _mount_names(listing.entries)
    for name, entry in listing.entries.items():
        upstream, used = {}, used_in(entry)
        try:
            listing.limits.check_on(name, entry)
            reader = EntryReader(entry, listing.variables, listing.limits, name)
            upstream = reader.read()
            used |= reader.variables_used
            if "url" in upstream and any(_reaches(upstream["url"], own) for own in own_addresses):
                raise Skipped("it points at this gateway")
        except Skipped as reason:
            result.skipped[name] = str(reason)
        except CannotRun as problem:
            result.failed[name] = str(problem)
        else:
            result.servers[mounts[name]] = upstream
            if mounts[name] != name:
                why = "the gateway's own route" if name in RESERVED_NAMES else "not fit for a URL"
                result.warnings.append(f"{name!r} is served on /{mounts[name]}/mcp: its name is {why}.")
            result.warnings += [f"Server {name!r}: {warning}" for warning in reader.warnings]
        result.variables[mounts[name]] = used
        SECRETS.note_references(used, upstream.get("url", ""))
    return result


def _mount_names(names: Collection[str]) -> dict[str, str]:
    """Each entry's mount name. It is independent of order and state, so moving an entry changes no URL."""
    mounts = {name: _path_segment(name) for name in names}
    uses = Counter(mounts.values())
    for name, segment in mounts.items():
        if not segment or (segment != name and uses[segment] > 1):
            digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
            mounts[name] = f"{segment or 'server'}-{digest[:6]}"
            while mounts[name] in uses:
                mounts[name] += "_"
            uses[mounts[name]] += 1
    return mounts


def _path_segment(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name) or not name.strip("."):
        letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
        name = re.sub(r"-*[^A-Za-z0-9._-][^A-Za-z0-9._]*", "-", letters).strip("-.")
    return f"{name.lstrip('.')}-server" if name in RESERVED_NAMES else name


def _reaches(url: str, own: Address | str) -> bool:
    host, port = _address(url)
    if isinstance(own, str):
        # People give the URL that clients use as the public URL too.
        root = urlsplit(own).path.rstrip("/").removesuffix("/mcp")
        return (host, port) == _address(own) and f"{urlsplit(url).path}/".startswith(f"{root}/")
    hosts = {own.host.lower()}
    if own.host in _ANY_HOST:
        hosts |= {*_LOCALHOST, *_ANY_HOST, socket.gethostname().lower()}
    elif hosts & _LOCALHOST:
        hosts |= {*_LOCALHOST, *_ANY_HOST}
    return port == own.port and host in hosts


def _address(url: str) -> Address:
    parts = urlsplit(url)
    return Address(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))
