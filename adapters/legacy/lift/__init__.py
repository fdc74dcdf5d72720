"""LEGACY: an old server as an `Upstream`, for 2026-07-28 clients.

upstream.py     takes each request, and gives it to one of the following
pool.py         lends sessions (session.py), by credential and client capabilities
call.py         one request at the server. A live question *parks* it until the client's *retry*
parked.py       finds a parked call by its *handle*, which the client holds as `requestState`
forwarding.py   takes a retry to the process that has its call
listen.py       `subscriptions/listen`
shapes.py       the old era's messages as the new era's, without I/O
"""
