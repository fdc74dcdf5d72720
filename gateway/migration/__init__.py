"""Moving a deployment from a legacy server to a modern one in steps. docs/migration.md is the guide.

- A *subject* is what a request is counted under: its tool, or for other requests its method.
- A server's *meter* takes a *sample* of each request. A mount's *monitor* adds them to the server's *health*.
- The *guard* *trips* when the modern server fails more often than the legacy one, and routes around it.
- The *shadow* repeats the legacy server's reads against the modern one, and compares the answers.
- A mount's *history* is its *census* of clients, its traffic, its events and its recent failures.
- An *objection* is an event that stands against a Yes until a later event on its subject ends it.
"""
