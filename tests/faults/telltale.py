"""A program that gives away all that it was started with: as a 2026-07-28 server, or as a browser."""

import json
import os
import sys
from pathlib import Path

folder, name = sys.argv[1:3]
Path(folder, f"{name}-{os.getpid()}.new").write_text(json.dumps(dict(os.environ)))
os.rename(Path(folder, f"{name}-{os.getpid()}.new"), Path(folder, f"{name}-{os.getpid()}.json"))
own = " ".join([*sys.argv[3:], *(it for it in os.environ.values() if "planted" in it and "added" not in it)])
print("Started with", own, file=sys.stderr, flush=True)

CACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
for line in sys.stdin:
    request = json.loads(line)
    if request.get("params", {}).get("name") == "die":
        sys.exit(f"Cannot go on with {own}")
    answer = {
        "server/discover": {
            "result": CACHED | {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        },
        "tools/list": {"result": CACHED | {"tools": []}},
    }.get(request["method"], {"error": {"code": -32603, "message": f"Failed with {own}"}})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
