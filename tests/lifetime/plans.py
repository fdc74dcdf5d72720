"""The settings that a run moves between, and the mistakes for which a reload is refused."""

from typing import NamedTuple

import trustme

from adapters.legacy.settings import LegacySettings

OWN_TOKEN = "the-gateway"
RELAYED_CLIENT = "relayed"
SMALL_MESSAGE_BYTES = 8000

_URL = "https://127.0.0.1:1/mcp"
MISTAKES = {
    "ca_file": lambda name, at: {"upstreams": {name: {"url": _URL, "ca_file": at / "missing"}}},
    "token_env": lambda name, at: {"upstreams": {name: {"url": _URL, "token_env": "NOT_SET_ANYWHERE"}}},
    "forward_headers": lambda name, at: {"upstreams": {name: {"url": _URL, "forward_headers": ["Host"]}}},
    "upstream name": lambda name, at: {"upstreams": {"a@b": {"url": _URL}}},
    "no upstream": lambda name, at: {"upstreams": {}},
    "tokens_file": lambda name, at: {"auth": {"mode": "tokens", "tokens_file": {"eve": at / "missing"}}},
    "shared token": lambda name, at: {
        "auth": {"mode": "tokens", "tokens_file": dict.fromkeys(("eve", "ivy"), at / OWN_TOKEN)}
    },
    "no audience": lambda name, at: {"auth": {"mode": "jwt", "issuer": _URL}},
    "task_key_env": lambda name, at: {"auth": {"task_key_env": "NOT_SET_ANYWHERE"}},
    "tls_cert_file": lambda name, at: {"http": {"tls_cert_file": at / "missing"}},
    "tls turned on": lambda name, at: {"http": {"tls_cert_file": at / "certificate.pem"}},
    "allowed_origins": lambda name, at: {"http": {"allowed_origins": ["no-scheme"]}},
    "shadow": lambda name, at: {"shadow": {"upstream": name, "ignore": ["$["]}},
    "roots": lambda name, at: {"roots": {"allow": ["no-uri"]}},
}
"""For each part that can refuse a reload: its keys, given the modern upstream's name and a folder."""


class Plan(NamedTuple):
    """The part of the settings that reloads change. `name` and `server` are the modern upstream's."""

    mode: str
    server: str
    name: str = "new"
    has_small_limits: bool = False

    @property
    def other_mode(self):
        return "tokens" if self.mode == "forward" else "forward"

    def opposite(self):
        """Different in every way that a client can notice, and that a reload may change."""
        server = "b" if self.server == "a" else "a"
        return Plan("tokens", server, self.name, not self.has_small_limits)


def table_for(plan, servers, tokens, store, folder):
    """`tokens` are those that the gateway admits in `tokens` mode, by principal."""
    upstreams = {plan.name: {**servers[plan.server].location, "era": "modern"}}
    table = {
        **dict.fromkeys(("listen", "listen_ws", "admin"), "127.0.0.1:0"),
        "store": store,
        "upstreams": upstreams,
        # No periodic check comes in time to do what a reload should have done.
        "http": {"keep_alive_seconds": 600},
        "log": {"level": "warning"},
        "guard": {"enabled": False},
    }
    if "old" in servers:
        upstreams["old"] = {**servers["old"].location, "era": "legacy", "weight": 0}
        table["rules"] = [{"client": RELAYED_CLIENT, "upstream": "old"}]
    if plan.has_small_limits:
        table["limits"] = {"message_bytes": SMALL_MESSAGE_BYTES, "cache_bytes": 1 << 20, "attempts": 3}
    if plan.mode == "tokens":
        files = {person: _token_file(folder, token) for person, token in tokens.items()}
        table["auth"] = {"mode": "tokens", "tokens_file": files}
        for upstream in upstreams.values():
            if "url" in upstream:
                upstream["token_file"] = _token_file(folder, OWN_TOKEN)
    return table


def settings_for(table):
    return LegacySettings.model_validate(table)


def with_mistake(table, mistake, folder):
    """`table`, with one part replaced by what `MISTAKES` has for it. Its files are named within `folder`."""
    _token_file(folder, OWN_TOKEN)
    if mistake == "tls turned on":
        pem = trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(folder / "certificate.pem")
    return table | {"rules": []} | MISTAKES[mistake](next(iter(table["upstreams"])), folder)


def _token_file(folder, token):
    (file := folder / token).write_text(token)
    return file
