"""The builds of eragate that these tests run: today's, and each release, installed from git history."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from tests.support import processes
from tests.support.peers import PEERS, QUICK_START, ROOT, _missing, program

RELEASES = [
    "85715935cd2cf56b68ef205cc87f229d0e18f00c",
    "b2d91ab4a2b47ff497ec0b0e384bacbf9bc237d5",
]
"""The commit of each release, oldest first. A test in this folder runs once for each that has its subject."""

_DEPENDENCIES = str(Path(aiohttp.__file__).parents[1])


@dataclass(frozen=True)
class Build:
    """An `eragate` executable, and the source tree that has its manual and examples."""

    name: str
    executable: Path
    source: Path

    def serve(self, *arguments, env=None):
        return processes.eragate("serve", *arguments, env=isolated(env), executable=self.executable)

    def run(self, *arguments, env=None):
        return processes.run(self.executable, *arguments, env=isolated(env))

    def manual(self, page):
        return (self.source / "docs" / page).read_text(encoding="utf-8")

    def table(self, page, heading):
        """The rows, as lists of cells, of the table in the manual whose header begins with `heading`."""
        rows = re.search(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", self.manual(page), re.M)[1]
        return [row.strip("| ").split(" | ") for row in rows.splitlines()]


TODAY = Build("today's code", Path(processes.ERAGATE), ROOT)


def installed(commit):
    """The release at `commit`. The first caller installs it in .peers/, while other test processes wait."""
    if _git("cat-file", "-e", commit).returncode:
        _missing(f"needs commit {commit[:7]} in the git history, which a shallow clone or an archive lacks")
    home = PEERS / "releases" / commit[:7]
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        marker = home / "installed"
        if not marker.exists() or marker.read_text() != _DEPENDENCIES:
            shutil.rmtree(home, ignore_errors=True)
            _install(commit, home)
            marker.write_text(_DEPENDENCIES)
    return Build(commit[:7], home / "env/bin/eragate", home / "source")


def archive(commit):
    """The files of a commit, as the bytes of a tar file."""
    made = _git("archive", commit)
    assert made.returncode == 0, made.stderr
    return made.stdout


def _install(commit, home):
    """The release borrows today's dependencies, so pip fetches only those that today's code has dropped."""
    (home / "source").mkdir(parents=True)
    subprocess.run(["tar", "-xC", home / "source"], input=archive(commit), check=True)
    venv.create(home / "env", symlinks=True)
    # Python reads no .pth file in a folder that is added this way, so today's editable install stays unseen.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home / "env"}))
    (packages / "dependencies.pth").write_text(_DEPENDENCIES)
    pip = sys.executable, "-m", "pip", "--python", home / "env", "--disable-pip-version-check"
    env = {**os.environ, "PYTHONPATH": ""}
    subprocess.run([*pip, "install", "--quiet", f"{home / 'source'}[redis]"], env=env, check=True)


def _git(*arguments):
    return subprocess.run([program("git"), "-C", ROOT, *arguments], capture_output=True)


def isolated(env):
    """A developer's PYTHONPATH could put today's modules before a release's."""
    return {"PYTHONPATH": str(QUICK_START), **(env or {})}
