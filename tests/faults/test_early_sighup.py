"""A SIGHUP that comes while the gateway starts is a reload, once it is ready."""

import pytest

from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer

HANG_UP_AT_IMPORT = """
import os, signal, sys

def hang_up(event, arguments):
    if event == "import" and arguments[0] in ("asyncio", "click", "aiohttp"):
        os.kill(os.getpid(), signal.SIGHUP)

sys.addaudithook(hang_up)
"""


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_a_sighup_during_the_imports_is_held(tmp_path, workers):
    (tmp_path / "sitecustomize.py").write_text(HANG_UP_AT_IMPORT)
    async with ScriptedServer() as server:
        arguments = "--upstream", server.url, "--workers", workers, "--store", tmp_path / "store.db"
        async with eragate("serve", *arguments, env={"PYTHONPATH": str(tmp_path)}) as gateway:
            await gateway.logged("Reloaded")
    assert gateway.log.count("Reloaded") == 1 and "replacing" not in gateway.log
