"""A server on stdio: `old_child.py FOLDER HABIT`. Each run leaves a file in FOLDER, named by its process id.

HABIT is what it does with `server/discover`: refuse, ignore, hang, exit, or answer as a server of both eras.
`slow` answers too, but its first run takes a while to start, as under npx. With `uneven` only the second
run starts quickly, and the first never. `crash` exits at once, and `lock` does so beside another run.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

SLOW_SECONDS = 2.5


def say(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def discover(id, habit):
    if habit == "refuse":
        say(id=id, error={"code": -32603, "message": "Not initialized"})
    elif habit == "exit":
        sys.exit(1)
    elif habit == "hang":
        sys.stdin.read()
    elif habit != "ignore":
        say(id=id, result={"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {}})


def call(id, name, arguments, meta):
    if name == "exit":
        sys.exit(3)
    elif name == "ask":
        asking[f"q-{id}"] = id
        say(id=f"q-{id}", method=arguments["method"], params={"message": str(os.getpid())})
    elif name == "hold":
        held.append((id, meta.get("progressToken")))
        say(method="notifications/progress", params={"progressToken": held[-1][1], "progress": 0})
    elif name == "release":
        for each, token in held:
            say(method="notifications/progress", params={"progressToken": token, "progress": 1})
            say(id=each, result={})
        say(id=id, result={})
    elif name == "log":
        say(method="notifications/message", params={"level": "error", "data": "Mine"})
        say(id=id, result={})
    elif name == "wedge":
        say(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 0})
        sys.stdin.read()
    elif name == "flood":
        say(id=id, result={"text": "x" * 100_000})
    else:
        say(id=id, result={"pid": os.getpid(), "heard": heard, "mark": os.environ.get("MARK")})


folder, habit = Path(sys.argv[1]), sys.argv[2]
earlier = len(list(folder.iterdir()))
(folder / str(os.getpid())).touch()
if (habit == "slow" and not earlier) or (habit == "uneven" and earlier > 1):
    time.sleep(SLOW_SECONDS)
elif habit == "uneven" and not earlier:
    sys.stdin.read()
elif habit == "crash":
    sys.exit(1)
elif habit == "lock":
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
heard, asking, held = [], {}, []
for line in sys.stdin:
    heard.append(message := json.loads(line))
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if method == "server/discover":
        discover(id, habit)
    elif method == "initialize":
        info = {"name": "old", "version": "1"}
        say(
            id=id,
            result={"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": info},
        )
    elif method == "notifications/initialized" and "EAGER" in os.environ:
        say(id=0, method="roots/list")
    elif method == "tools/call":
        call(id, params["name"], params["arguments"], params.get("_meta", {}))
    elif method is None and id in asking:
        say(id=asking.pop(id), result={"answer": message.get("result")})
    elif method == "tools/list" and "PAGES" in os.environ:
        pid, page = map(int, params.get("cursor", f"{os.getpid()} 1").split())
        more = {"nextCursor": f"{pid} {page + 1}"} if page < int(os.environ["PAGES"]) else {}
        assert pid == os.getpid(), "The cursor is another run's"
        say(id=id, result={"tools": [{"name": f"tool-{page}", "inputSchema": {"type": "object"}}], **more})
    elif method in ("ping", "tools/list"):
        say(id=id, result={"tools": []} if method == "tools/list" else {})
    elif method and id is not None:
        say(id=id, error={"code": -32601, "message": "Method not found"})
