"""The official suite's server scenarios of the skills extension, whose methods the gateway only passes on."""

import asyncio
from hashlib import sha256

from gateway.protocol.errors import INVALID_PARAMS
from tests.interop.conformance import run_suite
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer

ABOUT = {"name": "greet", "description": "Greet a person"}
TEXT = "---\nname: greet\ndescription: Greet a person\n---\nSay hello.\n"
FOLDER = "skill://greet"
FILE = {"uri": f"{FOLDER}/SKILL.md", "mimeType": "text/markdown"}
SUBFOLDER = {"uri": f"{FOLDER}/more", "name": "more", "mimeType": "inode/directory"}
SEAL = {"uri": FILE["uri"], "digest": f"sha256:{sha256(TEXT.encode()).hexdigest()}", "size": len(TEXT)}
SKILL = {"uri": FILE["uri"], "frontmatter": ABOUT, "resources": [SEAL]}
HINTS = {"ttlMs": 0, "cacheScope": "private"}


def only_for(uri, result):
    return lambda call: call.result(result) if call.params["uri"] == uri else call.error(INVALID_PARAMS)


async def test_every_check_of_the_skills_scenarios_passes_through_the_gateway():
    capabilities = {
        "resources": {},
        "extensions": {"io.modelcontextprotocol/skills": {"directoryRead": True}},
    }
    answers = {
        "skills/list": {"skills": [SKILL], **HINTS},
        "skills/get": only_for(FILE["uri"], {"skill": SKILL, **HINTS}),
        "resources/list": {"resources": [FILE | ABOUT]},
        "resources/read": only_for(FILE["uri"], {"contents": [FILE | {"text": TEXT}]}),
        "resources/directory/read": only_for(FOLDER, {"resources": [FILE | ABOUT, SUBFOLDER]}),
    }
    scenarios = [f"sep-2640-skills-{name}" for name in ("directory", "enumeration", "manifest")]
    async with (
        ScriptedServer(capabilities=capabilities, answers=answers) as server,
        eragate("serve", "--upstream", server.url) as gateway,
    ):
        # The suite skips its checks if the extension is not declared.
        runs = (
            run_suite(gateway.url, scenario=name, bad=("FAILURE", "WARNING", "SKIPPED")) for name in scenarios
        )
        assert await asyncio.gather(*runs) == [{name: []} for name in scenarios]
