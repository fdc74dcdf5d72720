import gc
import os

import pytest
import trustme

import adapters.legacy.transports  # noqa: F401 (sets an option of websockets before a test imports it)

pytest.register_assert_rewrite("tests.support")

from gateway.settings.secrets import SECRETS  # noqa: E402
from tests.support.peers import QUICK_START, ROOT  # noqa: E402 (after the line above)
from tests.support.steady_clock import steady_clock  # noqa: E402, F401 (a fixture for every test)

DESKTOP = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")

SLOW = (
    "tests/app/test_asking.py",
    "tests/cli/test_compare.py",
    "tests/cli/test_container.py",
    "tests/cli/test_examples.py",
    "tests/cli/test_install.py",
    "tests/cli/test_without_adapter.py",
    "tests/faults",
    "tests/gateway/notes/test_processes.py",
    "tests/interop",
    "tests/lifetime",
    "tests/login/test_stdio.py",
    "tests/releases",
)
"""Folders and modules that start many processes."""
MAIN_JOB = "tests/interop/test_official_sdks.py"
"""`make test` runs it although its folder is slow."""


def pytest_configure():
    """The developer's own settings must not reach the gateways under test, nor a test their browser."""
    for name in [name for name in os.environ if name.startswith(("ERAGATE_", *DESKTOP))]:
        del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays for good, so the garbage collector need not visit it, now or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    path = item.path.resolve()
    if path != ROOT / MAIN_JOB and any(path.is_relative_to(ROOT / each) for each in SLOW):
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    """The long tests, known by a time limit of their own, go first: the run then ends on short ones."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


@pytest.fixture(autouse=True)
def _no_secrets_of_earlier_tests():
    SECRETS.__init__()


@pytest.fixture(autouse=True, scope="session")
def _sign_ins_of_their_own(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True, scope="session")
def _processes_start_quickly(tmp_path_factory):
    stranger = tmp_path_factory.mktemp("trust") / "authority.pem"
    trustme.CA().cert_pem.write_to_path(stranger)
    os.environ["QUICK_START_AUTHORITY"] = str(stranger)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(QUICK_START), os.environ.get("PYTHONPATH")]))
