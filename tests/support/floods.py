"""Messages of awkward shapes, and floods of small ones. Sizes are in bytes, and are met roughly."""

import json
from random import Random

ROW = b'{"id":1,"name":"a","tags":["b"]}'


def repeated(item, size):
    return b"[%b%b]" % ((item + b",") * (size // (len(item) + 1)), item)


def string(piece, size):
    return b'"%b"' % (piece * (size // len(piece)))


def members(size):
    return b"{%b}" % b",".join(b'"%07x":1' % number for number in range(size // 12))


def irregular(size):
    """Small values in an order that a processor cannot predict, unlike that of the repeated shapes."""
    choice = Random(0).choice

    def value(depth):
        kind = choice(("scalar", "scalar", "scalar", "array", "array", "object")) if depth else "scalar"
        if kind == "array":
            return b"[%b]" % b",".join(value(depth - 1) for _ in range(choice((1, 1, 2, 3))))
        if kind == "object":
            return b'{"":%b}' % value(depth - 1)
        return choice((b"1", b"-1", b"[]", b"{}", b'""', b'"["'))

    return repeated(b",".join(value(12) for _ in range(5000)), size)


def ending_in_half_an_emoji(array):
    """The decoder gets to the very end of this before it fails, and has to start again."""
    return rb'%b,"\ud83d"]' % array[:-1]


SHAPES = {
    "string": lambda size: string(b"a", size),
    "rows": lambda size: repeated(ROW, size),
    "numbers": lambda size: repeated(b"11", size),
    "members": members,
    "empty arrays": lambda size: repeated(b"[]", size),
    "deep arrays": lambda size: repeated(b"[" * 250 + b"]" * 250, size),
    "irregular": irregular,
    "quoted brackets": lambda size: repeated(b'"[a]"', size),
    "escapes": lambda size: string(rb"{\"a\":\"b\\c\"}\n", size),
    "one emoji": lambda size: '"\N{GRINNING FACE}'.encode() + string(b"a", size)[1:],
    "half an emoji": lambda size: rb'"\ud83d' + string(rb"line\n", size)[1:],
    "irregular, then half an emoji": lambda size: ending_in_half_an_emoji(irregular(size)),
    "broken rows": lambda size: repeated(ROW, size)[:-1] + b",]",
}
"""By name, what makes one JSON value of a given size. All are valid but the last."""


def call_with(value, tool="echo", id=1):
    """A legacy `tools/call` that has the value as its argument `data`."""
    params = b'{"name":"%b","arguments":{"data":%b}}' % (tool.encode(), value)
    return request_with(params, id=id)


def request_with(params, method="tools/call", id=1):
    return b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":%b}' % (id, method.encode(), params)


def with_wrong_version_last(message):
    return b'%b,"jsonrpc":"1.0"}' % message[:-1].replace(b'"jsonrpc":"2.0",', b"", 1)


def result_with(value):
    """A modern tool's result that has the value in its structured content."""
    return b'{"resultType":"complete","content":[],"structuredContent":{"data":%b}}' % value


def response_with(result, id):
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (json.dumps(id).encode(), result)


def batch_of_numbers(size):
    return repeated(b"11", size)


def event(method, **params):
    return b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode()


def log_events(count=30_000):
    return event("notifications/message", level="error", data="again") * count


def progress_events(token, count=30_000):
    return b"".join(event("notifications/progress", progressToken=token, progress=n) for n in range(count))


def comments(size):
    return b":\n" * (size // 2)


def broken_lines(count=100_000):
    """For a child's standard output."""
    return b'{"jsonrpc":"2.0","result":{\n' * count


def frame_head(size, first_byte=0x81):
    """Of a client's WebSocket frame, by default a whole text. Its mask of zeros changes nothing."""
    length = bytes([0x80 | size]) if size < 126 else b"\xff" + size.to_bytes(8)
    return bytes([first_byte]) + length + bytes(4)


def long_uri(segments=100_000):
    return "file:///" + "a/" * segments


def round_of_questions(count=1000):
    """A modern result that asks that many forms at once."""
    form = {"type": "object", "properties": {"word": {"type": "string"}}}
    asked = {"method": "elicitation/create", "params": {"message": "A word?", "requestedSchema": form}}
    return {"resultType": "input_required", "inputRequests": {f"q{n}": asked for n in range(count)}}
