import pytest

from tests.support.processes import ERAGATE, run
from tests.support.scripted import ScriptedServer


@pytest.mark.parametrize("lift", ["true", "false"])
async def test_it_warns_that_it_does_not_lift(tmp_path, lift):
    async with ScriptedServer() as server:
        (tmp_path / "eragate.toml").write_text(f'[upstreams.old]\nurl = "{server.url}"\nlift = {lift}')
        status, output, errors = await run(ERAGATE, "stdio", "--config", "eragate.toml", cwd=tmp_path)
    assert (status, output) == (0, "")
    assert ("warning lift = true has no effect here" in errors) is (lift == "true")
