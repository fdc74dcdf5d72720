"""The shipped systemd unit, and the manual's command that signs in for it."""

import re

from gateway.login.record import RecordFile
from tests.support.peers import ROOT


def test_the_unit_and_the_manuals_login_keep_a_sign_in_in_the_same_writable_place(monkeypatch):
    unit = dict(re.findall(r"^(\w+)=(.*)", (ROOT / "config/eragate.service").read_text(), re.M))
    manual = (ROOT / "docs/login.md").read_text()
    for key in ("DynamicUser", "User", "StateDirectory", "EnvironmentFile"):
        assert f"-p {key}={unit[key]} " in manual
    assert f"-E {unit['Environment']} " in manual

    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv(*unit["Environment"].split("="))
    assert RecordFile("https://mcp.example.com/mcp").path.is_relative_to(f"/var/lib/{unit['StateDirectory']}")
