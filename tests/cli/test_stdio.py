import json

import pytest

from tests.gateway.front.harness import ENVELOPE
from tests.support.processes import ERAGATE, run
from tests.support.scripted import ScriptedServer


@pytest.mark.parametrize("lift", ["true", "false"])
async def test_it_warns_that_it_does_not_lift(tmp_path, lift):
    async with ScriptedServer() as server:
        (tmp_path / "eragate.toml").write_text(f'[upstreams.old]\nurl = "{server.url}"\nlift = {lift}')
        status, output, errors = await run(ERAGATE, "stdio", "--config", "eragate.toml", cwd=tmp_path)
    assert (status, output) == (0, "")
    assert ("warning lift = true has no effect here" in errors) is (lift == "true")


async def test_a_modern_client_is_told_what_to_do_and_may_still_fall_back_to_initialize():
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    sent = [
        ("server/discover", {"_meta": ENVELOPE}),
        ("tools/list", {"_meta": ENVELOPE}),
        ("initialize", hello),
    ]
    lines = "".join(
        json.dumps({"jsonrpc": "2.0", "id": it, "method": it, "params": params}) + "\n" for it, params in sent
    )
    _, output, _ = await run(ERAGATE, "stdio", input=lines.encode())
    discovered, listed, initialized = map(json.loads, output.splitlines())
    assert (discovered["error"]["code"], listed["error"]["code"]) == (-32601, -32600)
    assert all("run eragate serve" in it["error"]["message"] for it in (discovered, listed))
    assert initialized["result"]["protocolVersion"] == "2025-11-25"
