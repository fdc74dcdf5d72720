"""LEGACY: an old server as an `Upstream`, for 2026-07-28 clients.

upstream.py     takes each request. It serves `subscriptions/listen`, and makes a call of any other
pool.py         lends sessions (session.py), by credential and client capabilities
call.py         one request at the server. A live question *parks* it until the client's *retry*
parked.py       finds a parked call by its *handle*, which the client holds as `requestState`, in any process
shapes.py       the old era's messages as the new era's, without I/O
"""
