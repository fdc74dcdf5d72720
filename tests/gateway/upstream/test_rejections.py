"""What becomes of a server's 401 or 403."""

import json

import pytest

from gateway.upstream.identity import Denial
from gateway.upstream.seam import NotSent
from tests.gateway.upstream.calls import ALICE, start


@pytest.mark.parametrize(
    ("body", "content_type", "words"),
    [
        (b"Invalid Host:\r\n gateway\x1b", "text/plain", '"Invalid Host: gateway"'),
        (b'{"error": "no", "error_description": "Not on Sundays"}', "application/json", '"Not on Sundays"'),
        (b'{"message": "Forbidden"}', "application/json", '"Forbidden"'),
        (b"x" * 100_000, "text/plain", f'"{"x" * 300}"'),
        (b"<html>Forbidden</html>", "text/html", "(HTTP 403)"),
        (b"[" * 10_000, "application/json", "(HTTP 403)"),
    ],
    ids=["text", "oauth", "message", "long", "page", "deep"],
)
async def test_a_denial_quotes_the_server_and_blames_no_credentials(
    server, connect, body, content_type, words
):
    server.answers["tools/list"] = lambda exchange: exchange.http(403, body, content_type=content_type)
    with pytest.raises(Denial) as raised:
        await start(connect(), "tools/list", caller=ALICE)
    assert str(raised.value).endswith(words) and "credentials" not in str(raised.value)


@pytest.mark.parametrize(("status", "fault"), [(401, NotSent), (403, Denial)])
async def test_a_secret_that_the_server_repeats_reaches_no_client(
    server, connect, monkeypatch, status, fault
):
    monkeypatch.setenv("TOKEN", "swordfish")
    monkeypatch.setenv("KEY", "marlinspike")
    error = {"code": 1, "message": "Bad swordfish and marlinspike", "data": "swordfish"}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "error": error}).encode()
    server.answers["tools/list"] = lambda exchange: exchange.http(status, body)
    with pytest.raises(fault, match=r"Bad \.\.\. and \.\.\.") as raised:
        await start(connect(token_env="TOKEN", headers_env={"x-key": "KEY"}), "tools/list")
    assert "swordfish" not in repr(raised.value.as_error()) + bytes(raised.value.as_error().data).decode()


async def test_a_token_file_is_read_again_after_a_401(server, connect, tmp_path):
    def answer(exchange):
        return (
            exchange.result(tools=[])
            if exchange.headers["Authorization"] == "Bearer b"
            else exchange.http(401)
        )

    server.answers["tools/list"] = answer
    (file := tmp_path / "token").write_text("a\n")
    upstream = connect(token_file=file)
    for content in ("a\n", ""):
        file.write_text(content)
        with pytest.raises(NotSent, match="gateway's own credentials"):
            await start(upstream, "tools/list")
    file.write_text("b\n")
    for _ in range(2):
        assert (await start(upstream, "tools/list")).error is None
    assert [exchange.headers["Authorization"][-1] for exchange in server.exchanges] == list("aaabb")
