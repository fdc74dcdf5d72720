"""Each client's list of servers, written as its manual shows, becomes the same upstream keys."""

import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.settings.models import Address, CannotRun
from gateway.settings.servers_file import RESERVED_NAMES, read_servers_file

URL = "https://crm.example/mcp"
SECRET = "hunter2"
BEARER = {"Authorization": f"Bearer {SECRET}"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name, value in {"HOME": home, "USERPROFILE": home, "TOKEN": SECRET, "EMPTY": ""}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("UNSET", "XDG_CONFIG_HOME", "CODEX_HOME", "GEMINI_CLI_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def project(home):
    (project := home / "shop").mkdir()
    return project


@pytest.fixture
def read(project):
    def read(content, name="mcp.json", **options):
        file = project / name
        file.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        result = read_servers_file(file, **options)
        assert SECRET not in repr(result)
        for server in (each for each in result.servers.values() if "env" in each):
            # What is withheld depends on who runs the tests.
            server["env"] = {name: value for name, value in server["env"].items() if value is not None}
        return result

    return read


@pytest.fixture
def one(read):
    return lambda entry, **options: read({"mcpServers": {"it": entry}}, **options)


def command(line):
    program, *arguments = line.split() if isinstance(line, str) else line
    return {"command": program, "args": arguments}


def test_the_example_is_read_without_warnings(monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", SECRET)
    example = Path(__file__).parents[3] / "config/mcp.json"
    result = read_servers_file(example)
    assert list(result.servers) == ["notes", "files", "git", "crm"]
    assert result.servers["crm"] == {"url": "http://127.0.0.1:9000/mcp", "headers": BEARER}
    assert (result.warnings, list(result.skipped), result.failed) == ([], ["wiki"], {})


LOCAL = {"command": "uvx", "args": ["git"]}
DIALECTS = {
    "mcp.json": {
        "mcpServers": {
            "git": {"type": "stdio", **LOCAL, "env": {"KEY": "${TOKEN}"}},
            "crm": {"url": URL, "headers": {"Authorization": "Bearer ${TOKEN}"}},
        }
    },
    "plugin.json": {"git": {**LOCAL, "env": {"KEY": SECRET}}, "crm": {"url": URL, "headers": BEARER}},
    ".vscode/mcp.json": {
        "inputs": [],
        "servers": {
            "git": {**LOCAL, "env": {"KEY": "${env:TOKEN}"}, "cwd": "${workspaceFolder}"},
            "crm": {"type": "sse", "url": URL, "headers": {"Authorization": "Bearer ${env:TOKEN}"}},
        },
    },
    ".vscode/settings.json": {
        "editor.tabSize": 2,
        "mcp": {
            "servers": {"git": {**LOCAL, "env": {"KEY": SECRET}}, "crm": {"url": URL, "headers": BEARER}}
        },
    },
    ".cursor/settings.json": {
        "mcp.servers": {"git": {**LOCAL, "env": {"KEY": SECRET}}, "crm": {"url": URL, "headers": BEARER}}
    },
    ".gemini/settings.json": {
        "mcp": {"allowed": []},
        "mcpServers": {
            "git": {**LOCAL, "env": {"KEY": "$TOKEN"}, "cwd": ".", "trust": False},
            "crm": {"httpUrl": URL, "headers": {"Authorization": "Bearer $TOKEN"}},
        },
    },
    "mcp_config.json": {
        "mcpServers": {
            "git": {**LOCAL, "env": {"KEY": "${env:TOKEN}"}, "disabled": False, "disabledTools": []},
            "crm": {"serverUrl": URL, "headers": {"Authorization": "Bearer ${file:~/token}"}},
        }
    },
    ".zed/settings.json": {
        "context_servers": {
            "git": {"source": "custom", "enabled": True, **LOCAL, "env": {"KEY": SECRET}},
            "crm": {"url": URL, "headers": BEARER},
        }
    },
    "older-zed.json": {
        "context_servers": {
            "git": {"command": {"path": "uvx", "args": ["git"], "env": {"KEY": SECRET}}, "settings": {}},
            "crm": {
                "command": "npx",
                "args": ["mcp-remote", URL, "--header", "Authorization:Bearer ${TOKEN}"],
            },
        }
    },
    ".codex/config.toml": f"""
        tools.web_search = false
        [projects."/elsewhere"]
        trust_level = "trusted"
        [mcp_servers.git]
        command = "uvx"
        args = ["git"]
        env = {{
            KEY = "{SECRET}",
        }}
        [mcp_servers.crm]
        url = "{URL}"
        bearer_token_env_var = "TOKEN"
    """,
    "opencode.jsonc": {
        "mcp": {
            "git": {"type": "local", "command": ["uvx", "git"], "environment": {"KEY": "{env:TOKEN}"}},
            "crm": {"url": URL, "enabled": True, "headers": {"Authorization": "Bearer {file:../token}"}},
        }
    },
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_servers(read, home, project, name):
    (home / "token").write_text(f"{SECRET}\n")
    result = read(DIALECTS[name], name)
    assert result.servers == {
        "git": {"command": ["uvx", "git"], "env": {"KEY": SECRET}, "cwd": str(project)},
        "crm": {"url": URL, "headers": BEARER},
    }
    assert (result.warnings, result.skipped, result.failed) == ([], {}, {})


def test_claude_codes_own_file_gives_the_users_servers_and_the_current_projects(read, project, monkeypatch):
    monkeypatch.chdir(project)
    projects = {
        project.as_posix(): {"mcpServers": {"both": {"url": URL}}, "disabledMcpServers": ["off"]},
        "/elsewhere": {"mcpServers": {"theirs": LOCAL}},
        "/empty": {"mcpServers": {}},
    }
    users = {"mine": LOCAL, "both": LOCAL, "off": LOCAL}
    result = read({"mcpServers": users, "projects": projects}, "../.claude.json")
    mine = {"command": ["uvx", "git"], "env": {"CLAUDE_PROJECT_DIR": str(project)}}
    assert result.servers == {"mine": mine, "both": {"url": URL}}
    assert list(result.skipped) == ["off"]
    assert result.warnings == ["Start eragate in '/elsewhere' to serve that project's 'theirs'."]


def test_plain_json_of_any_size_is_read_without_json5(tmp_path):
    (file := tmp_path / "big.json").write_text(json.dumps({"history": ["x" * 99] * 9999, "servers": {}}))
    script = (
        "import sys, pathlib, gateway.settings.servers_file as s;"
        "s.read_servers_file(pathlib.Path(sys.argv[1])); print({'json5', 'dotenv'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True).strip() == "set()"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, project, encoding, line_end):
    text = r"""// Don't commit C:\Users\me
    {"servers": { /* "it's" */
        "//": "a comment too",
        "it": {"command": "C:\\Program Files\\x.exe", "args": ["http://é/*", "\ud83d\ude00", 80,],
               "cwd": ".\\tools\\x", "envFile": "${workspaceFolder}\\.env", "env": {"B": true},},
    }}"""
    (project / ".env").write_text('A="1 $x"\n# no\nexport B=2\n', encoding, newline=line_end)
    result = read(text.replace("\n", line_end).encode(encoding), ".cursor/mcp.json")
    assert result.servers["it"] == {
        "command": ["C:\\Program Files\\x.exe", "http://é/*", "😀", "80"],
        "env": {"A": "1 $x", "B": "true"},
        "cwd": str(project / "tools/x"),
    }
    assert (result.warnings, result.failed) == ([], {})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"a": 1,\r\n "b": hunter2}', "line 2, column 7"),
        ('// a comment\n{"a": "hunter2"\n  "b": 2}', "line 3, column 3"),
        ('{"a": "hunter2', "line 1, column 15"),
        ('{"a": "C:\\Users\\hunter2"}', "line 1, column 10. Write each backslash"),
        ('{"a": "hunter2",' + " " * 500_000 + "}", "cannot have comments or trailing commas"),
        ("[" * 5000, "nested too deeply"),
        (" \n", "is empty"),
        (b'{"a": "hunter2\xe9"}', "save it as UTF-8"),
        (b'```json\n{"mcpServers": {}}\n```', "Markdown code block"),
        ('["hunter2"]', "lists no servers"),
        ('{"theme": "hunter2"}', "lists no servers"),
        ('{"mcpServers": ["hunter2"]}', "should be an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_file_is_refused_without_quoting_it(read, text, said):
    with pytest.raises(CannotRun, match=said) as refusal:
        read(text)
    assert "mcp.json" in str(refusal.value)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_a_missing_file_is_refused(project):
    with pytest.raises(CannotRun, match=r"Cannot read .*absent\.json"):
        read_servers_file(project / "absent.json")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${UNSET:-a:-b}/${TOKEN:-c}/${EMPTY:-d}/${EMPTY}/${UNSET:-}", f"a:-b/{SECRET}/d//"),
        ("${UNSET:-${TOKEN}}", SECRET),
        ("${workspaceFolderBasename}${/}${pathSeparator}", f"shop{os.sep}{os.sep}"),
        ("${OWN}", "from env"),
        ("${INDIRECT}", "${TOKEN}"),
        ("$TOKEN ${1} ${a%b} {env:TOKEN} ${", "$TOKEN ${1} ${a%b} {env:TOKEN} ${"),
    ],
)
def test_variables_are_filled_in_once(one, monkeypatch, written, meant):
    monkeypatch.setenv("INDIRECT", "${TOKEN}")
    result = one({**command(["x", written]), "env": {"OWN": "from env", "TOKEN": "the child's"}})
    assert result.servers["it"]["command"] == ["x", meant]


def test_a_dollar_sign_in_a_password_survives_geminis_bare_variables(one):
    gemini = ".gemini/settings.json"
    assert one({**LOCAL, "env": {"A": "x$hunter2"}}, name=gemini).servers["it"]["env"] == {"A": "x$hunter2"}
    assert one({**LOCAL, "env": {"A": "$UNSET"}}, name=gemini).failed == {
        "it": "The variable UNSET is not set"
    }


def test_a_file_for_all_projects_never_takes_the_home_folder_for_the_workspace(read, home):
    servers = {"wide": command("files ${workspaceFolder}"), "own": command("~/x ${userHome}")}
    result = read({"mcpServers": servers}, "../.cursor/mcp.json")
    assert "${workspaceFolder} has no value" in result.failed["wide"]
    assert result.servers == {"own": {"command": [f"{home}/x", str(home)]}}


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"url": URL, "headers": {"A": "hunter2 ${input:api-key}"}}, "${input:api-key}"),
        (command("x hunter2${UNSET}"), "UNSET is not set"),
        ({**LOCAL, "env": {"A": "${env:UNSET}"}}, "UNSET is not set"),
        ({**LOCAL, "env": {"A": "${file:absent}"}}, "Cannot read the file 'absent'"),
        ({**LOCAL, "env": {"A=hunter2": ""}}, "not a variable's name"),
        ({**LOCAL, "env": ["A=hunter2"]}, "env should be an object"),
        ({**LOCAL, "envFile": "absent"}, "Cannot read the envFile"),
        ({**LOCAL, "disabled": "true"}, "true or false"),
        ({"command": "x", "args": "hunter2"}, "args should be a list"),
        ({"command": "C:\new\tools"}, "backslash"),
        ({"command": "${EMPTY}"}, "empty"),
        ({"command": "~\0"}, "null character"),
        ({"url": "https://me:hunter2@crm.example"}, "no user or password"),
        ({"url": "ws://crm.example?key=hunter2"}, "http(s)"),
        ({"url": "http://crm.example:hunter2"}, "http(s)"),
        ({"url": URL, "headers": {"A": "hunter2\r\nB: c"}}, "line break"),
        ({"url": URL, "headers": {"A": "Bearer\N{NO-BREAK SPACE}hunter2"}}, "no-break space"),
        ({"url": URL, "headers": {"Authorization: hunter2": None}}, "name is not valid"),
        (command(f"npx mcp-remote {URL} --header hunter2"), "NAME:VALUE"),
        (command("npx mcp-remote"), "no URL"),
        (command(f"npx mcp-remote {URL} --header-file hunter2"), "Cannot read mcp-remote's --header-file"),
        ({"url": URL, "headersHelper": "echo hunter2"}, "Only the client can honour headersHelper"),
        ({"url": URL, "authProviderType": "google_credentials"}, "authProviderType"),
        ({"url": URL, "bearer_token_env_var": "hunter2"}, "bearer_token_env_var names is not set"),
        ({**LOCAL, "environment_id": "remote"}, "environment_id"),
        ({"args": ["hunter2"]}, "no command"),
        ("hunter2", "should be an object"),
    ],
)
def test_a_bad_entry_fails_alone(read, entry, said):
    result = read({"servers": {"bad": entry, "good": {"url": URL}}})
    assert said in result.failed["bad"]
    assert (list(result.servers), result.warnings) == (["good"], [])


def test_entries_that_are_turned_off_are_skipped_before_they_can_fail(read):
    broken = {"url": "${UNSET}"}
    servers = {
        "a": {**broken, "disabled": True},
        "b": {"enabled": False},
        "c": broken,
        "d": broken,
        "e": LOCAL,
    }
    result = read({"mcpServers": servers, "mcp": {"allowed": [*"abce"], "excluded": ["c"]}})
    assert (list(result.skipped), list(result.servers), result.failed) == ([*"abcd"], ["e"], {})


@pytest.mark.parametrize(
    "launcher",
    [
        "npx mcp-remote",
        "/usr/bin/npx -y mcp-remote@latest",
        "npx -p mcp-remote@0.1.38 mcp-remote",
        "bunx --bun mcp-remote",
        "pnpm dlx mcp-remote@^0.1",
        "npm exec --yes -- mcp-remote",
        "C:\\Windows\\cmd.exe /d /C npx.cmd -y mcp-remote",
        "mcp-remote",
    ],
)
def test_mcp_remote_becomes_its_url(one, launcher):
    line = f"{launcher} --header Authorization:${{TOKEN}} {URL} 3334 --transport sse-first --debug"
    result = one({**command(line), "env": {"TOKEN": "Bearer ${TOKEN}"}})
    assert (result.servers, result.warnings) == ({"it": {"url": URL, "headers": BEARER}}, [])


def test_mcp_remotes_header_file_is_read_from_the_commands_folder(one, project):
    lines = "# Signed by hand\n\n  Authorization: Bearer ${TOKEN}\nX-A: file\nX-B: file"
    (project / "headers").write_text(lines, "utf-8-sig", newline="\r\n")
    result = one(command(f"npx mcp-remote --header X-A:1 --header-file headers {URL} --header X-B:2"))
    assert result.servers["it"] == {"url": URL, "headers": {"X-A": "file", "X-B": "2", **BEARER}}
    assert (result.warnings, result.variables["it"]) == ([], {"TOKEN"})


def test_vs_code_fills_in_the_home_folder_and_adds_to_the_path(read, one, home):
    entry = {**command("~/x ~/data ~ a~ ~root --in=~/b"), "env": {"PATH": "/more"}}
    assert read({"servers": {"it": entry}}, "../.config/Code/User/mcp.json").servers["it"] == {
        "command": [f"{home}/x", f"{home}/data", str(home), "a~", "~root", "--in=~/b"],
        "env": {"PATH": f"{os.environ['PATH']}{os.pathsep}/more"},
        "cwd": str(home),
    }
    elsewhere = one(entry).servers["it"]
    assert (elsewhere["command"][1], elsewhere["env"]) == ("~/data", {"PATH": "/more"})


@pytest.mark.parametrize("name", [".mcp.json", ".claude-plugin/plugin.json"])
def test_a_claude_code_plugin_knows_its_folder_and_starts_in_the_current_one(read, project, name):
    result = read({"mcpServers": {"it": command("${CLAUDE_PLUGIN_ROOT}/x ${CLAUDE_PROJECT_DIR}")}}, name)
    assert result.servers["it"] == {
        "command": [f"{project}/x", os.getcwd()],
        "env": {"CLAUDE_PLUGIN_ROOT": str(project), "CLAUDE_PROJECT_DIR": os.getcwd()},
    }


def test_claude_code_gives_a_command_the_variables_of_its_settings(read, project):
    read({"env": {"A": "all", "B": "all"}, "mcpServers": {}}, ".claude/settings.json")
    result = read({"mcpServers": {"it": {**LOCAL, "env": {"B": "own"}}}}, ".mcp.json")
    assert result.servers["it"]["env"] == {"A": "all", "B": "own", "CLAUDE_PROJECT_DIR": str(project)}


def test_gemini_cli_finds_variables_in_its_env_file(read, home):
    (home / ".gemini").mkdir()
    (home / ".gemini/.env").write_text("UNSET=file\nTOKEN=file")
    result = read({"mcpServers": {"it": command("x $UNSET $TOKEN")}}, ".gemini/settings.json")
    assert result.servers["it"]["command"] == ["x", "file", SECRET]


def test_codex_fills_in_nothing_but_the_variables_that_an_entry_names(read, project):
    result = read(
        f"""
        [mcp_servers.a]
        command = "x"
        args = ["~/a", "${{UNSET}}"]
        env_vars = [{{ name = "TOKEN" }}, "UNSET"]
        env.A = "$TOKEN"
        tools.rm.approval_mode = "prompt"
        [mcp_servers.b]
        url = "{URL}"
        http_headers = {{ A = "1", B = "2" }}
        env_http_headers = {{ A = "TOKEN", B = "EMPTY", C = "UNSET" }}
        [mcp_servers.c]
        command = 2026-07-28
        """,
        "config.toml",
    )
    assert result.servers == {
        "a": {
            "command": ["x", "~/a", "${UNSET}"],
            "env": {"TOKEN": SECRET, "A": "$TOKEN"},
            "cwd": str(project),
        },
        "b": {"url": URL, "headers": {"A": SECRET, "B": "2"}},
    }
    assert result.warnings == [
        "Server 'a': 'env.A' is passed on as written.",
        "Server 'a': 'tools' is ignored.",
    ]
    assert (result.variables["b"], list(result.failed)) == ({"TOKEN", "EMPTY", "UNSET"}, ["c"])


def test_codex_lays_a_projects_entry_over_the_users(read, home):
    read('mcp_servers.it = { command = "x", env.A = "1", env_vars = ["TOKEN"] }', "../.codex/config.toml")
    (home / ".codex/.env").write_text("TOKEN=file")
    result = read('mcp_servers.it.env.B = "2"', ".codex/config.toml")
    assert result.servers["it"]["env"] == {"TOKEN": "file", "A": "1", "B": "2"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[mcp_servers.a]\ncommand = "C:\\Users\\hunter2"', "line 2. Write each backslash"),
        ('[mcp_servers.a]\ncommand = "C:\\hunter2"', "line 2. Write each backslash"),
        ("[mcp_servers.a]\nenv.A = hunter2", "line 2"),
        ("[mcp_servers.a]\nenv.A = 1hunter2", "line 2"),
        ('[mcp_servers.a]\nurl = "hunter2"\nurl = "hunter2"', '"url" already exists'),
        ('[servers.a]\nurl = "hunter2"', r"no \[mcp_servers.NAME\]"),
        ("#" * 500_001, "more than 500,000 characters"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_toml_is_refused_without_quoting_it(read, text, said):
    with pytest.raises(CannotRun, match=said) as refusal:
        read(text, "CONFIG.TOML")
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_what_only_zed_can_start_fails_alone(read):
    servers = {
        "extension": {"settings": {"key": SECRET}},
        "shell": {"command": "cd /srv && ./serve", "args": []},
        "off": {"enabled": False, "settings": {}},
        "it": command("x ${UNSET} ~/a"),
    }
    result = read({"context_servers": servers})
    assert [server["command"] for server in result.servers.values()] == [["x", "${UNSET}", "~/a"]]
    assert "extension's server" in result.failed["extension"] and "to a shell" in result.failed["shell"]
    assert list(result.skipped) == ["off"]


@pytest.mark.parametrize(
    ("key", "entry", "transport"),
    [
        ("mcpServers", {"type": "sse", "url": URL}, "sse"),
        ("mcpServers", {"type": "http", "url": URL}, "http"),
        ("mcpServers", {"type": "sse", "httpUrl": URL}, None),
        ("mcpServers", command(f"npx mcp-remote {URL} --transport sse-only"), "sse"),
        ("servers", {"type": "http", "url": URL}, None),
        ("mcp", {"type": "remote", "url": URL}, None),
    ],
)
def test_a_transport_is_fixed_only_where_the_client_fixes_it(read, key, entry, transport):
    assert read({key: {"it": entry}}).servers["it"].get("transport") == transport


def test_a_whole_command_line_is_split(one):
    line = f'npx mcp-remote {URL} --header "Authorization: Bearer ${{TOKEN}}"'
    for entry in ({"command": line}, command(["cmd", "/c", line])):
        assert one(entry).servers["it"] == {"url": URL, "headers": BEARER}
    assert one({"command": "/opt/my tools/x"}).servers["it"]["command"] == ["/opt/my tools/x"]


@pytest.mark.parametrize(
    "line",
    [
        f"docker run image mcp-remote {URL}",
        f"npx @acme/mcp-remote {URL}",
        f"npx -p mcp-remote mcp-remote-client {URL}",
        f"npx mcp-remote {URL} --header-command ./sign",
        "npx server-filesystem /src/eragate",
        "eragate notes --stdio",
    ],
)
def test_other_commands_stay_commands(one, line):
    assert one(command(line)).servers["it"]["command"] == line.split()


@pytest.mark.parametrize(
    "entry",
    [
        {"url": "http://localhost:8080/git/mcp"},
        {"url": "http://[::1]:8080/sse"},
        {"url": "https://TOOLS.example:443/gate/git/mcp"},
        command("npx mcp-remote http://127.0.0.1:8080/mcp"),
        command("eragate stdio --upstream ${UNSET}"),
        command(f"eragate stdio --upstream {URL}"),
        command("eragate stdio --upstream https://crm.example/it/mcp --deny-tool rm"),
        command("eragate stdio --upstream http://127.0.0.1:8080/it/mcp"),
        command("uvx eragate@0.1 stdio"),
        command("cmd /c C:\\bin\\eragate.exe stdio"),
    ],
)
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_an_entry_for_the_gateway_itself_is_skipped(one, entry, host):
    result = one(entry, own_addresses=[Address(host, 8080), "https://tools.example/gate/mcp"])
    assert (list(result.skipped), result.servers, result.warnings) == (["it"], {}, [])


@pytest.mark.parametrize(
    "url", ["http://localhost:8081/mcp", "http://127.0.0.2:8080/mcp", "https://tools.example/gateau/mcp"]
)
def test_the_gateways_neighbours_are_served(one, url):
    own = [Address("127.0.0.1", 8080), "https://tools.example/gate"]
    assert one({"url": url}, own_addresses=own).servers == {"it": {"url": url}}


def test_keys_that_are_not_honoured_are_named(read):
    servers = {
        "a": {**LOCAL, "autoApprove": ["rm"], "timeout": 5, "env": {"X": None}},
        "b": {**command(f"npx mcp-remote {URL} --ignore-tool rm --host hunter2"), "env": {"CA": SECRET}},
        "c": {"url": URL, "headers": {"Key": "$TOKEN"}, "oauth": {"clientSecret": SECRET}, "tools": ["*"]},
    }
    assert read({"mcpServers": servers}).warnings == [
        "Server 'a': 'env.X' is ignored.",
        "Server 'a': 'autoApprove', 'timeout' are ignored.",
        "Server 'b': '--host', 'env.CA' are ignored.",
        "Server 'b': its URL is used without the command, and so without the command's sign-in.",
        "Server 'c': 'headers.Key' is passed on as written; for a variable, write ${NAME}.",
        "Server 'c': 'oauth' is ignored.",
    ]


def test_a_name_that_is_written_twice_is_reported(read):
    result = read('{"servers": {"a": {"url": "http://one"}, "a": {"url": "http://two"},}}')
    assert result.servers == {"a": {"url": "http://two"}}
    assert result.warnings == ["'a' is written twice; the last one counts."]


@pytest.mark.parametrize(
    ("name", "mount"),
    [
        ("Brave Search", "Brave-Search"),
        ("@acme/crm - test", "acme-crm-test"),
        ("Café", "Cafe"),
        ("mcp", "mcp-server"),
        (" ask ", "ask-server"),
        (".well-known", "well-known-server"),
        ("日本語", "server-77710a"),
        ("..", "server-5ec1f7"),
    ],
)
def test_a_name_is_made_fit_for_a_url_and_that_is_said(read, name, mount):
    result = read({"servers": {name: {"url": URL}}})
    assert list(result.servers) == [mount]
    assert result.warnings[0].startswith(f"{name!r} is served on /{mount}/mcp")


NAMES = st.text("a-. é日/\n", max_size=3) | st.sampled_from([*sorted(RESERVED_NAMES), "mcp-server"])


def test_every_server_gets_a_mount_of_its_own_whatever_the_order(read):
    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(st.lists(NAMES, unique=True, min_size=1, max_size=12))
    def check(names):
        entries = [(name, {"url": f"{URL}/{number}"}) for number, name in enumerate(names)]
        servers = read({"servers": dict(entries)}).servers
        assert len(servers) == len(names)
        assert servers == read({"servers": dict(reversed(entries))}).servers
        assert all(re.fullmatch(r"[A-Za-z0-9._-]+", mount) and mount.strip(".") for mount in servers)
        assert not RESERVED_NAMES & servers.keys()
        assert all(servers[name] == entry for name, entry in entries if name in ("a", "a-a", "mcp-server"))

    check()
