"""A modern server that is killed at the step which a call's `die_at` names: JOURNAL [http].

Each step is a line of the journal, with the call's `key`. Over HTTP, a parent keeps the port open and
replaces the process at once, so a request that was wrongly repeated would arrive.
"""

import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
QUESTION = {"inputRequests": {"sure": {"method": "elicitation/create", "params": FORM}}, "requestState": "s"}
FACTS = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
}
ONE_AT_A_TIME = threading.Lock()
"""A step is noted after its bytes are sent, so the next request could overtake the note, or kill it."""


def serve(request, write, frame):
    params = request["params"]

    def step(name):
        with open(sys.argv[1], "a") as journal:
            print(json.dumps([params["arguments"]["key"], name, os.getpid()]), file=journal)
        if params["arguments"].get("die_at") == name:
            os.kill(os.getpid(), signal.SIGKILL)

    def result(kind, **members):
        return frame({"jsonrpc": "2.0", "id": request["id"], "result": {"resultType": kind, **members}})

    def send(what, data):
        write(data[:40])
        step(f"half the {what}")
        write(data[40:])
        step(f"the {what}")

    if request["method"] in FACTS:
        write(result("complete", **FACTS[request["method"]]))
    elif "inputResponses" not in params:
        step("the call")
        send("question", result("input_required", **QUESTION))
    else:
        step("the answer")
        step("the effect")
        progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1}
        write(frame({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress}))
        step("the progress")
        send("result", result("complete", content=[{"type": "text", "text": "paid"}]))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        head = [b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"]

        def write(data):
            self.wfile.write(b"%b%x\r\n%b\r\n" % (head.pop() if head else b"", len(data), data))

        with ONE_AT_A_TIME:
            serve(request, write, lambda message: f"data: {json.dumps(message)}\n\n".encode())
            write(b"")


def over_http():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"listening on http://127.0.0.1:{server.server_port}/mcp", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    while child := os.fork():
        try:
            os.wait()
        except KeyboardInterrupt:
            os.kill(child, signal.SIGKILL)
            return
    server.serve_forever()


def over_stdio():
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            serve(request, lambda data: os.write(1, data), lambda each: f"{json.dumps(each)}\n".encode())


if __name__ == "__main__":
    (over_http if sys.argv[2:] else over_stdio)()
