"""LEGACY: the one client of old servers.

A *link* (link.py) carries any number of sessions to one server, in one of three ways:

    Streamable HTTP   http.py                 the server knows a session by its id, from any process
    HTTP+SSE          held.py over http.py    a session is one open stream
    stdio             held.py over child.py   a session is one child process

The last two are *held* sessions: each lives and ends with its *pipe*, in one process.
"""
