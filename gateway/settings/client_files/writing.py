"""Writes the gateway's mounts as a client's settings, for `check --entries`."""

import json
import os
import shutil
import sys

from gateway.settings.documents import Table

TOKEN = "MCP_TOKEN"
"""The variable from which a client takes its token."""

# For each client: the key of its servers, the key of a URL, an entry's type, and how it names the token.
_FORMS = {
    "claude-code": ("mcpServers", "url", "http", f"${{{TOKEN}}}"),
    "cursor": ("mcpServers", "url", None, f"${{env:{TOKEN}}}"),
    "gemini": ("mcpServers", "httpUrl", None, f"${{{TOKEN}}}"),
    "opencode": ("mcp", "url", "remote", f"{{env:{TOKEN}}}"),
    "vscode": ("servers", "url", "http", f"${{env:{TOKEN}}}"),
    "windsurf": ("mcpServers", "serverUrl", None, f"${{env:{TOKEN}}}"),
    "zed": ("context_servers", "url", None, "YOUR_TOKEN"),
}
CLIENTS = sorted([*_FORMS, "claude-desktop", "codex"])


def write_entries(client: str, urls: dict[str, str], with_token: bool) -> str:
    """A whole file, with an entry for each name in `urls`."""
    if client == "codex":
        token = f'bearer_token_env_var = "{TOKEN}"\n' if with_token else ""
        return "\n".join(f'[mcp_servers."{name}"]\nurl = "{url}"\n{token}' for name, url in urls.items())
    if client == "claude-desktop":
        document = {"mcpServers": {name: _bridge(url, with_token) for name, url in urls.items()}}
    else:
        servers_key, url_key, kind, token = _FORMS[client]
        typed: Table = {"type": kind} if kind else {}
        headers = {"headers": {"Authorization": f"Bearer {token}"}} if with_token else {}
        document = {servers_key: {name: typed | {url_key: url} | headers for name, url in urls.items()}}
    return json.dumps(document, indent=2) + "\n"


def _bridge(url: str, with_token: bool) -> Table:
    """Claude Desktop's file takes only commands, and it may not have the shell's PATH."""
    program = shutil.which("eragate", path=os.path.dirname(sys.executable)) or shutil.which("eragate")
    entry: Table = {"command": program or "eragate", "args": ["stdio", "--upstream", url]}
    if with_token:
        entry["args"] += ["--header", f"Authorization:Bearer ${{{TOKEN}}}"]
        entry["env"] = {TOKEN: "YOUR_TOKEN"}
    return entry
