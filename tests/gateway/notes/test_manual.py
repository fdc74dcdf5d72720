import re
import tomllib

from gateway.cli.notes import NotesSettings
from tests.support.peers import ROOT


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert found
    return found


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


def test_the_porting_guide_quotes_the_real_code():
    source = "".join(unindented(path.read_text()) for path in (ROOT / "gateway/notes").glob("*.py"))
    assert [code for code in blocks("migration.md", "python") if unindented(code) not in source] == []


def test_the_settings_in_the_manual_are_valid():
    for settings in blocks("notes.md", "toml"):
        assert NotesSettings.model_validate(tomllib.loads(settings)).notes.workspaces
