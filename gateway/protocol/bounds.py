"""Fixed limits on payloads that the gateway opens, far above real use, and the scanners that measure JSON.

A scanner builds no values, which can take forty times the memory of their text. It works by whole-buffer
operations, never by a Python step for each token. Its answer is exact for valid JSON. For broken JSON it
may be wrong, which is harmless: the decoder refuses that anyway.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sized
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from gateway.protocol.errors import INVALID_PARAMS, RpcError

KIB = 1024

OPENED_VALUES = 100_000
"""The members or items that opening one payload may yield."""
LIST_VALUES = 1_000_000
"""The values, at all levels, in a list whose items are opened one by one, such as a page of tools."""
DESCRIPTION_BYTES = 256 * KIB
"""The size of `clientInfo`, and of a client's capabilities. A session sends both with each request."""
HEADER_VALUE_BYTES = 1024 * KIB
URI_BYTES = 64 * KIB
ROOTS = 1000
ROOTS_BYTES = 1024 * KIB
ROUND_QUESTIONS = 100

CHUNK_BYTES = 128 * 1024
MENDED_SURROGATES = 100_000

_NOT_BRACKETS = bytes(set(range(256)) - set(b'"[]{}'))
_NOT_VALUE_MARKS = bytes(set(range(256)) - set(b'"[{,'))
_BRACKETS_AS_BITS = bytes.maketrans(b"[{]}", b"1100")
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
_PAIR_BYTES = len(rb"\ud83d\ude00")
_is_array = re.compile(rb"\s*+\[").match
_read_value = json.JSONDecoder(parse_int=len).raw_decode  # `int` refuses a very long number.


def check_size(what: str, value: Sized, limit: int) -> None:
    if len(value) > limit:
        raise RpcError(INVALID_PARAMS, f"{what} is larger than the gateway's limit of {limit // KIB:,} KiB")


def nests_deeper(data: bytes, limit: int) -> bool:
    depth, states = 0, _depth_states(limit)
    for bits in _outside_strings(data, _BRACKETS_AS_BITS, _NOT_BRACKETS):
        size = len(bits) // 8 + 1
        packed, state = int(bits.ljust(size * 8, b"0"), 2), states[depth]
        for byte in packed.to_bytes(size):
            state = state[byte]
        if state is states[-1]:
            return True
        depth = max(depth + 2 * packed.bit_count() - len(bits), 0)
    return False


def has_more_values(data: bytes | Raw | memoryview, limit: int) -> bool:
    """Counts the members and items at all levels. An empty object or array counts as holding one."""
    counts = accumulate(map(len, _outside_strings(data, None, _NOT_VALUE_MARKS)))
    return any(count > limit for count in counts)


def has_more_items(array: bytes | Raw, limit: int) -> bool:
    """Counts the items of an array, and nothing inside them. Nothing may follow its closing bracket."""
    if not _is_array(memoryview(array)) or not has_more_values(array, limit):
        return False
    try:
        # Without that bracket, a shorter array is only cut off, while a longer one is of the wrong type.
        _fixed_length(limit).decode(memoryview(array)[:-1])
    except msgspec.DecodeError as problem:
        return isinstance(problem, msgspec.ValidationError)
    return False


def value_end(data: bytes, start: int) -> tuple[int, bool]:
    """Where the value at `start` ends, and True; or where it breaks, and False. May raise RecursionError.

    This builds the value. An object with too many values for that is taken to end at the last brace.
    """
    rest = memoryview(data)[start:]
    is_dear = has_more_values(rest, OPENED_VALUES)
    # In Latin-1 each byte keeps its place. An escaped emoji would make its string four times as large.
    text = str(rest[:OPENED_VALUES] if is_dear else rest, "latin-1").replace(r"\u", r"\n")
    try:
        return start + _read_value(text)[1], True
    except json.JSONDecodeError as problem:
        return (max(data.rfind(b"}"), start) + 1, True) if is_dear else (start + problem.pos, False)


def check_utf8(data: bytes) -> None:
    """Raises `UnicodeDecodeError`. As one string, a message with one emoji takes four times its size."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), CHUNK_BYTES):
        end = min(start + CHUNK_BYTES, len(data))
        try:
            decoder.decode(data[start:end], end == len(data))
        except UnicodeDecodeError as problem:
            place = end - len(problem.object) + problem.start
            raise UnicodeDecodeError("utf-8", data, place, place + 1, problem.reason) from None


def mend_surrogates(data: bytes) -> bytes:
    """JavaScript writes half an emoji as a lone surrogate, which msgspec refuses. Each becomes U+FFFD.

    Every byte keeps its place. With nothing to mend, the result is `data` itself.
    """
    if b"\\" not in data:
        return data
    starts = _lone_surrogates(data)
    if not starts:
        return data
    view = memoryview(data)
    begins = (0, *(start + len(rb"\ufffd") for start in starts))
    return rb"\ufffd".join(view[begin:end] for begin, end in zip(begins, (*starts, len(data)), strict=True))


def _lone_surrogates(data: bytes) -> list[int]:
    escapes, starts = data.replace(b"\\\\", b"__"), list[int]()
    for begin in range(0, len(data), CHUNK_BYTES):
        end = begin + CHUNK_BYTES
        found = _LONE_SURROGATE.finditer(escapes, begin, end + _PAIR_BYTES)
        starts += (match.start() for match in found if match.start() < end)
        if len(starts) >= MENDED_SURROGATES:
            break
    return starts[:MENDED_SURROGATES]


def _outside_strings(data: bytes | Raw | memoryview, table: bytes | None, dropped: bytes) -> Iterator[bytes]:
    """Chunk by chunk, what `bytes.translate` leaves of the text between strings. It must keep quotes."""
    view, in_string, is_escaped = memoryview(data), False, False
    for start in range(0, len(view), CHUNK_BYTES):
        chunk, is_escaped = bytes(view[start + is_escaped : start + CHUNK_BYTES]), False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            is_escaped = chunk.endswith(b"\\")
        marks = chunk.translate(table, dropped)
        # Most strings are empty by now, and dropping two quotes changes nothing around them.
        pieces = marks.replace(b'""', b"").split(b'"') if b'"' in marks else [marks]
        yield b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0


@lru_cache(maxsize=4)
def _depth_states(limit: int) -> list[list[Any]]:
    """A state for each depth up to the limit, and a last one for deeper, which is never left.

    `state[byte]` is the state after the eight brackets that the byte's bits stand for, where 1 opens.
    """
    states: list[list[Any]] = [[] for _ in range(limit + 2)]
    for byte in range(256):
        walk = [*accumulate(1 if bit == "1" else -1 for bit in f"{byte:08b}")]
        peak, end = max(0, *walk), walk[-1]
        for depth, state in enumerate(states):
            state.append(states[-1 if depth + peak > limit else max(depth + end, 0)])
    return states


@lru_cache(maxsize=4)
def _fixed_length(length: int) -> msgspec.json.Decoder[object]:
    return msgspec.json.Decoder(tuple.__class_getitem__((Raw,) * length))
