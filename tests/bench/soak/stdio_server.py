"""`python -m tests.bench.soak.stdio_server ERA`: `echo` and `ask`, in a child that starts quickly."""

import json
import sys

from tests.bench.tools import LEGACY, MODERN, QUESTION, TOOLS

COMPLETE = {"resultType": "complete"}
CACHED = COMPLETE | {"cacheScope": "public", "ttlMs": 3_600_000}
OFFER = {"capabilities": {"tools": {}}}
FIXED = {
    "modern": {
        "server/discover": CACHED | OFFER | {"supportedVersions": [MODERN]},
        "tools/list": CACHED | {"tools": TOOLS},
    },
    "legacy": {
        "initialize": OFFER | {"protocolVersion": LEGACY, "serverInfo": {"name": "bench", "version": "1"}},
        "tools/list": {"tools": TOOLS},
        "ping": {},
    },
}


def send(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def question(words):
    return {"method": "elicitation/create", "params": QUESTION | {"message": words}}


def modern_call(id, params):
    words = params["arguments"]["text"]
    if params["name"] != "ask":
        send(id=id, result=COMPLETE | text(words))
    elif answers := params.get("inputResponses"):
        send(id=id, result=COMPLETE | text(params["requestState"] + answers["word"]["content"]["word"]))
    else:
        asked = {"inputRequests": {"word": question(words)}, "requestState": "state:"}
        send(id=id, result={"resultType": "input_required", **asked})


def legacy_call(id, params):
    """A question has the id of its call."""
    words = params["arguments"]["text"]
    if params["name"] == "ask":
        send(id=id, **question(words))
    else:
        send(id=id, result=text(words))


def serve(era):
    for message in map(json.loads, sys.stdin):
        id, method = message.get("id"), message.get("method")
        if method is None:
            word = message.get("result", {}).get("content", {}).get("word", "no answer")
            send(id=id, result=text("state:" + word))
        elif method == "tools/call":
            (modern_call if era == "modern" else legacy_call)(id, message["params"])
        elif method in FIXED[era]:
            send(id=id, result=FIXED[era][method])
        elif id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    serve(sys.argv[1])
