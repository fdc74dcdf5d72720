"""Today's code keeps what each release offered, and opens what it stored: see docs/design.md.

What a release offered is read from its own help, manual and running process. Both builds are driven from
outside, by their executable and over HTTP.
"""

import pytest

from tests.releases.builds import RELEASES, installed
from tests.releases.peers import sdk1_server
from tests.support.redis import redis_server


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request):
    return installed(request.param)


@pytest.fixture(scope="session", params=RELEASES[1:], ids=lambda commit: commit[:7])
def later_release(request):
    """The first release stored no questions, history or sign-ins."""
    return installed(request.param)


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    """A value for `--store`."""
    if request.param == "sqlite":
        yield tmp_path / "sessions.db"
    else:
        async with redis_server(persistent=False) as redis:
            yield redis.url


@pytest.fixture
async def legacy_server():
    async with sdk1_server() as server:
        yield server
