import json
import logging
import os
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.settings.models import Log
from gateway.telemetry import throttle
from gateway.telemetry.logs import call_logger, configure_logging
from gateway.telemetry.refusals import log_refusal
from gateway.telemetry.report import CallReport, Client, RefusalReport

AWKWARD = 'a b\n2030 error "x"=\\ \r\x1b[2J\u2028\x85\u202e\ud83d'


def report(name="editor", outcome="ok"):
    client = Client(name, "1.2", "legacy", "2025-11-25", "http")
    return CallReport(client, "ann", "new", "tools/call", name, outcome, 0.01234, 2.5)


@pytest.fixture(autouse=True)
def restored_logging():
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    yield
    root.handlers[:] = handlers
    root.setLevel(level)
    logging.getLogger("eragate").setLevel(logging.NOTSET)
    logging.captureWarnings(False)


def configured(settings):
    configure_logging(settings)
    return call_logger(settings)


def test_a_call_is_one_readable_line_on_stderr(capsys):
    configured(Log())(report())
    out, err = capsys.readouterr()
    time, rest = err.split(" ", 1)
    assert not out
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", time)
    assert rest == (
        "info    tools/call ok tool=editor server_ms=12.3 person_ms=2500 upstream=new principal=ann"
        " client=editor/1.2 protocol=2025-11-25 transport=http\n"
    )


def test_a_call_is_one_json_object_on_request(capsys):
    configured(Log(format="json"))(report("éditeur"))
    entry = json.loads(capsys.readouterr().err)
    expected = {"tool": "éditeur", "outcome": "ok", "server_ms": 12.3, "person_ms": 2500, "era": "legacy"}
    assert entry.items() >= expected.items()


@pytest.mark.parametrize("format", ["text", "json"])
@settings(derandomize=True, max_examples=60, suppress_health_check=list(HealthCheck), deadline=None)
@given(text=st.text() | st.sampled_from([AWKWARD, AWKWARD * 10_000, "x" * 10**6]))
def test_what_a_client_chooses_stays_short_and_on_its_line(capsys, format, text):
    client = Client(text, text, "modern", text, "http")
    configured(Log(format=format))(CallReport(client, text, "new", text, text, "refused", 0))
    line = capsys.readouterr().err.removesuffix("\n")
    assert line.isprintable()
    assert len(line) < 8000
    if format == "json":
        assert json.loads(line)["tool"][:80] == text[:80]


def test_a_name_cannot_pass_for_another_field(capsys):
    configured(Log())(report("x principal=root"))
    assert ' tool="x principal=root" ' in capsys.readouterr().err


@pytest.mark.parametrize(("level", "lines"), [("debug", 2), ("info", 2), ("warning", 1), ("error", 0)])
def test_the_level_chooses_which_calls_are_logged(capsys, level, lines):
    observe = configured(Log(level=level))
    observe(report())
    observe(report(outcome="failed"))
    assert capsys.readouterr().err.count("\n") == lines


def test_a_log_that_nobody_reads_does_not_fail_the_call(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with pytest.raises(BrokenPipeError), open(writer, "w", buffering=1) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        result = configured(Log())(report())
    assert result is None


def test_other_messages_are_escaped_and_tracebacks_indented(capsys):
    configure_logging(Log())
    logging.getLogger("eragate").error("saw %s", AWKWARD * 1000, exc_info=ValueError(AWKWARD))
    first, *rest = capsys.readouterr().err.splitlines()
    assert " error   saw a b\\n2030" in first
    assert first.isprintable() and first.endswith("...")
    assert rest and all(line.startswith("    ") and line.isprintable() for line in rest)


def test_other_messages_are_json_too_and_libraries_stay_quiet_at_debug(capsys):
    configure_logging(Log(format="json", level="debug"))
    logging.getLogger("websockets.server").debug("Authorization: Bearer hunter2")
    logging.getLogger("eragate").debug("saw %s", AWKWARD, exc_info=ValueError("why"))
    entry = json.loads(capsys.readouterr().err)
    assert (entry["message"], entry["exception"]) == (f"saw {AWKWARD}", "ValueError: why")


def messages(capsys):
    """What was logged, once the period has ended."""
    logging.getLogger().handlers[0].filters[0].flush()
    return [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()]


def test_a_flood_of_different_refusals_is_a_bounded_number_of_lines(capsys):
    configure_logging(Log(format="json"))
    for number in range(1000):
        log_refusal(RefusalReport(f"Host {number} is not allowed", "POST /mcp", "", status=403))
    *lines, last = messages(capsys)
    assert len(lines) == throttle.DISTINCT_CAUSES
    assert last == f"Refused {1000 - throttle.DISTINCT_CAUSES} more within 60 s: various causes"


def test_repeats_of_a_warning_are_counted_and_it_shows_again_in_the_next_period(capsys):
    configure_logging(Log(format="json"))
    for _ in range(2):
        for name in "aaba":
            logging.getLogger("eragate").warning("%s is full", name)
        assert messages(capsys) == ["a is full", "b is full", "Left out 2 more within 60 s: a is full"]


def test_a_flood_of_one_warning_hides_no_other(capsys):
    configure_logging(Log(format="json"))
    for number in range(60):
        logging.getLogger("eragate").warning("Cut off %d", number)
    logging.getLogger("eragate").warning("The store is down")
    summary = "Left out 10 more within 60 s: various warnings like Cut off 0"
    assert messages(capsys)[50:] == ["The store is down", summary]


def test_calls_and_a_childs_lines_are_never_throttled(capsys):
    observe = configured(Log(format="json"))
    for _ in range(100):
        observe(report(outcome="failed"))
        logging.getLogger("eragate").info("%s: %s", "server", "again")
    assert messages(capsys) == ["call", "server: again"] * 100


def test_the_last_lines_and_counts_are_written_at_exit_in_order():
    program = """
import logging, sys
from gateway.settings.models import Log
from gateway.telemetry.logs import configure_logging
configure_logging(Log())
for _ in range(3):
    logging.warning("full")
sys.exit("the end")
"""
    first, *rest = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stderr.splitlines()
    assert first.endswith("full") and rest[0] == "the end"
    assert rest[1].endswith("Left out 2 more within 60 s: full")


def test_workers_that_share_a_full_pipe_do_not_tear_each_others_lines():
    worker = """
from gateway.settings.models import Log
from gateway.telemetry.logs import call_logger, configure_logging
from gateway.telemetry.report import CallReport, Client
report = CallReport(Client("a", "1", "legacy", "2025-11-25", "http"), None, "new", "ping", None, "ok", 0)
configure_logging(Log(format="json"))
observe = call_logger(Log())
print(flush=True)
input()
for _ in range(3000):
    observe(report)
print(flush=True)
input()
"""
    reading, writing = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writing, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", worker], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", worker], **pipes) as other,
        open(reading, "rb", buffering=0) as log,
    ):
        os.close(writing)
        one.stdout.readline(), other.stdout.readline()
        one.stdin.write(b"\n"), other.stdin.write(b"\n")
        one.stdout.readline(), other.stdout.readline()
        text = bytearray()
        while len(text) < 6000 * (text.find(b"\n") + 1 or 1000):
            text += log.read(50)
        one.stdin.write(b"\n"), other.stdin.write(b"\n")
        lines = text.splitlines()
    assert [json.loads(line)["method"] for line in lines] == ["ping"] * 6000
