"""What a client has turned off or confined stays so: servers, tools and variables."""

import json

import pytest

from gateway.settings.loading import read_served
from gateway.settings.models import CannotRun, Settings
from gateway.settings.secrets import SECRETS
from gateway.upstream.child import Command

TOOLS = ["get_a", "get.b", "Get_C", "rm", "rm_all", "a[1]", "a1"]
RUN = {"command": "run"}
REMOTE = {"command": "npx", "args": ["mcp-remote", "https://crm.example/mcp"]}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves the first of the files, whose paths start at the home folder."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("GEMINI_CLI_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)

    def serve(files, **flags):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_served(Settings, None, {"servers_file": tmp_path / next(iter(files)), **flags})

    return serve


def offered(served):
    return [name for name in TOOLS if served.settings.mounts()["it"].tools.admits(name)]


def all_but(*names):
    return [name for name in TOOLS if name not in names]


def ignoring(*patterns):
    return {**REMOTE, "args": [*REMOTE["args"], *(word for it in patterns for word in ("--ignore-tool", it))]}


@pytest.mark.parametrize(
    ("entry", "tools"),
    [
        ({"includeTools": ["rm(x)", "a[1]", "get_*"]}, ["rm", "a[1]"]),
        ({"includeTools": []}, []),
        ({"includeTools": ["rm", "a1"], "excludeTools": ["rm"]}, ["a1"]),
        ({"excludeTools": ["a[1]", "get_*"]}, all_but("a[1]")),
        ({"disabledTools": ["rm"]}, all_but("rm")),
        ({"disabledTools": ["*"]}, []),
        ({"enabledTools": ["rm", "a1"], "allowedTools": ["a1", "get_a"]}, ["a1"]),
        ({"tools": ["*"], "autoApprove": ["rm"], "alwaysAllow": ["rm"], "sandboxEnabled": False}, TOOLS),
        ({"tools": ["rm"]}, ["rm"]),
        (ignoring("GET_*", "a[1]", "r?"), all_but("get_a", "Get_C", "a[1]")),
    ],
)
def test_an_entrys_lists_are_its_mounts_filter(serve, entry, tools):
    assert offered(serve({"mcp.json": {"mcpServers": {"it": RUN | entry}}})) == tools


@pytest.mark.parametrize(
    ("keys", "tools"),
    [
        ({"excludeTools": ["rm", "it__a1", "other__get_a"]}, all_but("rm", "a1")),
        ({"tools": {"exclude": ["mcp_it_rm"], "allowed": ["a1"], "core": ["ls"]}}, all_but("rm")),
        ({"tools": {"exclude": ["mcp_it_*"]}}, []),
        ({"tools": {"it*": False}}, []),
        ({"tools": {"other*": False, "bash": False}, "permission": "ask"}, TOOLS),
        ({"tools": {"it_get_*": False, "*_all": False}}, all_but("get_a", "get.b", "rm_all")),
        ({"tools": {"it_rm": False}, "permission": {"it_rm": "allow"}}, TOOLS),
        ({"permission": {"*": "deny", "bash": "allow", "it_rm*": "ask", "it_rm_all": "deny"}}, ["rm"]),
        ({"permission": {"it_rm*": {"*": "deny"}, "it_get*": "allow"}}, all_but("rm", "rm_all")),
    ],
)
def test_the_files_lists_are_its_mounts_filter(serve, keys, tools):
    assert offered(serve({"settings.json": {"mcpServers": {"it": RUN}, **keys}})) == tools


def test_claude_codes_denials_are_its_mounts_filter(serve):
    rules = {"permissions": {"deny": ["mcp__it__rm", "mcp__i", "Bash"], "allow": ["mcp__it__a1"]}}
    files = {"shop/.mcp.json": {"mcpServers": {"it": RUN}}, "shop/.claude/settings.json": rules}
    assert offered(serve(files)) == all_but("rm")


@pytest.mark.parametrize(
    ("keys", "tools"),
    [
        ('enabled_tools = ["rm", "a1", "get_*"]\ndisabled_tools = ["rm"]', ["a1"]),
        ('enabled_tools = ["*"]', []),
        ('tools.rm.approval_mode = "prompt"\n[tools]\nit_rm = false\n[sandbox]\nmode = "read-only"', TOOLS),
    ],
)
def test_codexs_lists_are_its_mounts_filter(serve, keys, tools):
    assert offered(serve({".codex/config.toml": f'[mcp_servers.it]\ncommand = "run"\n{keys}'})) == tools


SWITCHES = {"context_servers": {"it": {"tools": {"rm": False, "a[1]": True}}}}
PERMISSIONS = {"mcp:it:rm": {"default": "deny"}, "mcp:it:a1": {"default": "confirm"}, "mcp:it:get_a": {}}


@pytest.mark.parametrize(
    ("agent", "tools"),
    [
        ({"profiles": {"write": SWITCHES}}, all_but("rm")),
        ({"profiles": {"mine": SWITCHES}}, TOOLS),
        ({"profiles": {"mine": SWITCHES}, "default_profile": "mine"}, ["a[1]"]),
        ({"default_profile": "minimal"}, []),
        ({"tool_permissions": {"tools": PERMISSIONS}}, all_but("rm")),
        ({"tool_permissions": {"tools": PERMISSIONS, "default": "deny"}}, ["a1"]),
    ],
)
def test_zeds_default_profile_and_permissions_are_its_mounts_filter(serve, agent, tools):
    project = {"shop/.zed/settings.json": {"context_servers": {"it": RUN}}}
    served = serve(project | {".config/zed/settings.json": {"agent": agent}})
    assert offered(served) == tools
    assert served.warnings == ([] if tools else ["Server 'it': the client's settings hide all its tools."])


def test_opencodes_rules_for_all_projects_lie_beneath_a_projects(serve):
    project = {"mcp": {"it": RUN}, "permission": {"it_a1": "allow"}}
    users = {"tools": {"it_rm": False}, "permission": {"it_a1": "deny"}}
    served = serve({"shop/opencode.json": project, ".config/opencode/opencode.json": users})
    assert offered(served) == all_but("rm")


def test_a_claude_code_plugin_is_limited_under_its_own_name(serve):
    plugin = {"v1/.mcp.json": {"it": RUN}, "v1/.claude-plugin/plugin.json": {"name": "crm"}}
    denied = {"permissions": {"deny": ["mcp__plugin_crm_it__rm"]}, "enabledPlugins": {"crm@shop": True}}
    assert offered(serve(plugin | {".claude/settings.json": denied})) == all_but("rm")
    assert "it" in serve(plugin | {".claude/settings.json": {"enabledPlugins": {"crm@shop": False}}}).skipped


def test_claude_code_denies_a_server_by_name_command_or_url(serve):
    servers = {"a": RUN, "b": RUN | {"args": ["b"]}, "c": {"url": "https://crm.example/mcp"}, "d": RUN}
    rules = [{"serverName": "a"}, {"serverCommand": ["run", "b"]}, {"serverUrl": "https://*.example/*"}]
    served = serve(
        {"shop/.mcp.json": {"mcpServers": servers}, ".claude/settings.json": {"deniedMcpServers": rules}}
    )
    assert (list(served.skipped), list(served.settings.servers)) == ([*"abc"], ["d"])


def test_vs_codes_sandbox_is_only_for_the_entries_that_ask_for_it(serve):
    servers = {"it": RUN | {"sandboxEnabled": True}, "other": RUN}
    served = serve({"mcp.json": {"servers": servers, "sandbox": {"filesystem": {"denyRead": ["/"]}}}})
    assert (list(served.failed), list(served.settings.servers)) == (["it"], ["other"])


def test_a_table_of_tools_only_narrows_the_entrys(serve):
    files = {"mcp.json": {"mcpServers": {"it": RUN | {"includeTools": ["get_a", "rm", "rm_all", "a1"]}}}}
    own = {"it": {"tools": {"allow": ["get*", "rm*"], "deny": ["rm"]}}}
    assert offered(serve(files, servers=own)) == ["get_a", "rm_all"]
    assert offered(serve(files, servers=own, tools={"deny": ["get*"]})) == ["rm_all"]


@pytest.mark.parametrize(
    ("entry", "keys", "reason"),
    [
        ({"sandboxEnabled": True}, {}, "sandboxEnabled asks for a sandbox"),
        ({"sandbox": {"network": {}}}, {}, "sandbox asks for a sandbox"),
        ({}, {"sandbox": {"network": {}}}, "asks for a sandbox"),
        ({}, {"tools": {"sandbox": "docker"}}, "asks for a sandbox"),
        ({"excludeTools": "rm"}, {}, "excludeTools should be a list"),
        ({"tools": {"rm": False}}, {}, "tools should be a list"),
        ({}, {"permission": {"it_rm*": "deny", "it_rm_all": "allow"}}, "cannot follow"),
    ],
)
def test_a_limit_that_cannot_be_honoured_fails_its_entry_alone(serve, entry, keys, reason):
    served = serve({"mcp.json": {"mcpServers": {"it": RUN | entry, "other": REMOTE}, **keys}})
    assert list(served.settings.servers) == ["other"]
    assert reason in served.failed["it"]


OFF = {"my it": {"enabled": False}, "other": {"enabled": True}}


@pytest.mark.parametrize(
    ("file", "others"),
    [
        (".gemini/settings.json", {".gemini/mcp-server-enablement.json": OFF}),
        ("shop/.gemini/settings.json", {".gemini/mcp-server-enablement.json": OFF}),
        ("copy/settings.json", {"copy/mcp-server-enablement.json": OFF}),
        ("shop/.gemini/settings.json", {".gemini/settings.json": {"mcp": {"excluded": ["MY IT"]}}}),
        ("shop/.mcp.json", {"shop/.claude/settings.local.json": {"disabledMcpjsonServers": ["My it"]}}),
        ("shop/.mcp.json", {".claude/settings.json": {"disabledMcpjsonServers": ["My it"], "sandbox": True}}),
    ],
)
def test_a_server_that_is_turned_off_in_another_file_is_skipped(serve, file, others):
    served = serve({file: {"mcpServers": {"My it": RUN, "other": RUN}}, **others})
    assert (list(served.skipped), list(served.settings.servers)) == (["My it"], ["other"])


def test_claude_code_turns_a_projects_server_off_in_its_own_file(serve, tmp_path):
    state = {"projects": {str(tmp_path / "shop"): {"disabledMcpServers": ["it"]}}}
    assert "it" in serve({"shop/.mcp.json": {"mcpServers": {"it": RUN}}, ".claude.json": state}).skipped


def test_switches_that_cannot_be_read_turn_nothing_on(serve):
    with pytest.raises(CannotRun, match=r"enablement\.json is not valid JSON"):
        serve(
            {".gemini/settings.json": {"mcpServers": {"it": RUN}}, ".gemini/mcp-server-enablement.json": "{"}
        )


def test_a_child_gets_its_own_entrys_variables_and_those_that_all_programs_need(serve, monkeypatch, tmp_path):
    values = {"A": "value-a", "B": "value-b", "C": "value-c", "D": "value-d", "JAVA_HOME": str(tmp_path)}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    entries = {
        "a": RUN | {"env": {"T": "${A}", "P": "${PATH}:${JAVA_HOME}/bin:${HOME}"}},
        "b": {"command": "docker", "args": ["run", "-e", "B", "--env", "D"]},
        "off": {"url": "http://x", "headers": {"K": "${B}${env:C}"}, "disabled": True},
    }
    servers = serve({"mcp.json": {"mcpServers": entries}}, store_password_env="D").settings.mounts()
    got = {name: Command.of(mount.upstreams[name]).environment() for name, mount in servers.items()}
    asked, everyones = {*values, "PATH", "HOME"}, {"JAVA_HOME", "PATH", "HOME"}
    assert (asked & got["a"].keys(), asked & got["b"].keys()) == ({"A", *everyones}, {"B", *everyones})


def test_an_entry_on_http_sse_is_legacy_without_a_probe(serve):
    served = serve({"mcp.json": {"mcpServers": {"it": {"type": "sse", "url": "https://crm.example/sse"}}}})
    upstream = served.settings.mounts()["it"].upstreams["it"]
    assert (upstream.transport, upstream.era) == ("sse", "legacy")


@pytest.mark.parametrize(
    "files",
    [
        {"config.toml": 'mcp_servers.it = { command = "run", env_vars = ["B"] }'},
        {"mcp.json": {"servers": {"it": RUN | {"env": {"A": None}}}}},
    ],
)
def test_a_child_lacks_the_variables_that_its_client_withholds(serve, monkeypatch, files):
    for name in "AB":
        monkeypatch.setenv(name, "value")
    got = Command.of(serve(files).settings.mounts()["it"].upstreams["it"]).environment()
    assert {"A", "B", "HOME", "PATH"} & got.keys() == {"B", "HOME", "PATH"}


def test_ordinary_settings_are_not_taken_for_secrets(serve, monkeypatch):
    monkeypatch.setenv("HOST", "crm.example")
    entries = {
        "a": {"command": "uvx", "args": ["--from", "mcp-server-git", "git"], "env": {"MODE": "production"}},
        "b": {"url": "https://${HOST}/servers/mcp?format=compact", "headers": {"X-Tenant": "acme-shop"}},
    }
    serve({"mcp.json": {"mcpServers": entries}})
    assert SECRETS.values == ()


@pytest.mark.parametrize("name", ["MYSQL_PWD", "PASSCODE", "SESSION_JWT", "API_KEYS", "DB_PASS", "GH_PAT"])
def test_a_written_value_is_a_secret_by_the_words_that_the_trace_knows(serve, name):
    serve({"mcp.json": {"mcpServers": {"it": RUN | {"env": {name: "hunter2", "SPIN": "widdershins"}}}}})
    assert SECRETS.values == ("hunter2",)


@pytest.mark.parametrize(
    ("flags", "oauth"),
    [
        (["--allow-http"], {"allow_http": True}),
        (["--resource", "https://crm.example/${UNSET:-a}"], {"resource": "https://crm.example/a"}),
        (["--resource", ""], {"params": {"resource": ""}}),
    ],
)
def test_mcp_remotes_oauth_flags_lie_beneath_the_mounts_own_keys(serve, flags, oauth):
    entry = {"command": "mcp-remote", "args": [*flags, "https://crm.example/mcp"]}
    served = serve(
        {"mcp.json": {"mcpServers": {"it": entry}}}, servers={"it": {"oauth": {"client_id": "me"}}}
    )
    upstream = served.settings.mounts()["it"].upstreams["it"]
    assert upstream.url == "https://crm.example/mcp"
    assert upstream.oauth.model_dump(exclude_unset=True) == oauth | {"client_id": "me"}
