import re
from pathlib import Path

import pytest

from gateway.compare.scenario import Scenario, read_scenario
from gateway.protocol.jsonrpc import encode
from gateway.settings.models import CannotRun

EXAMPLE = Path(__file__).parents[3] / "config/scenario.toml"


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_with_a_byte_order_mark_and_other_line_ends_reads_the_same(tmp_path, newline):
    file = tmp_path / "scenario.toml"
    file.write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline=newline)
    assert read_scenario(file) == read_scenario(EXAMPLE)


def test_arguments_keep_their_digits(tmp_path):
    file = tmp_path / "scenario.toml"
    file.write_text(
        "[[steps]]\ntool = 't'\narguments = { n = 1234567890123456789012345, x = 0.10000000000000000001 }"
    )
    [step] = read_scenario(file).steps
    assert encode(step.arguments) == b'{"n":1234567890123456789012345,"x":0.10000000000000000001}'


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "there are no [[steps]]"),
        (b"[[steps]\n", "line 1"),
        (b"[[step]]\ntool = 't'", "step: unknown key"),
        (b"[[steps]]\ntool = 't'\n[[steps]]\ntool = 't'\nrepeat = true", "step 2, repeat: unknown key"),
        (b"[[steps]]\ntool = 't'\nprompt = 'p'", "step 1: give exactly one of"),
        (b"[[steps]]\ntool = 't'\nanswers = [{ action = 'yes' }]", "step 1, answers 1, action: "),
        (b"[[steps]]\ntool = 't'\narguments = '{'", "step 1, arguments: "),
        (b"[[steps]]\ntool = 't'\narguments = { x = nan }", "JSON has no nan"),
        (b"[[steps]]\ntool = 't'\nroot_argument = 'folder'", "exactly one entry in roots"),
        (b"lists = true\nignore = ['$.a[']", "is not a JSON path"),
        ("lists = true".encode("utf-16"), "save it as UTF-8"),
        (b"```toml\nlists = true\n```", "Markdown code block"),
        ("lists =\N{NO-BREAK SPACE}true".encode(), "column 8). That line holds a no-break space"),
        ("[[steps]]\ntool = “t”".encode(), "curly quotes"),
        (b"[[steps]]\ntool = search", "Text needs quotes"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, complaint):
    file = tmp_path / "scenario.toml"
    file.write_bytes(content)
    with pytest.raises(CannotRun, match=re.escape(complaint)) as refusal:
        read_scenario(file)
    assert str(file) in str(refusal.value)


@pytest.mark.parametrize(
    ("mount", "urls", "tools"),
    [
        ("git", ["http://h/wiki/mcp"], ["any", "of git"]),
        (None, ["http://h/mcp", "http://h/gate/wiki/sse/?key=1"], ["any", "of wiki"]),
        (None, ["http://h/api/mcp"], ["any", "of "]),
        (None, [], ["any", "of "]),
    ],
)
def test_a_step_with_a_mount_runs_only_against_that_mount(mount, urls, tools):
    steps = [{"tool": "any"}, *({"tool": f"of {name}", "mount": name} for name in ("git", "wiki", ""))]
    assert [step.tool for step in Scenario(steps=steps).for_mount(mount, urls).steps] == tools


def test_a_scenario_with_no_step_for_these_arms_names_its_mounts():
    scenario = Scenario(steps=[{"tool": "t", "mount": name} for name in ("wiki", "git")])
    with pytest.raises(CannotRun, match="--mount: 'git', 'wiki'"):
        scenario.for_mount(None, ["http://h/mcp"])
