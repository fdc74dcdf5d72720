"""A/B comparison of two endpoints. docs/compare.md is the guide.

- An *arm* is one endpoint with its client. Both arms run each *step* of a *scenario*.
- A difference is *expected* if the protocol versions mandate it, and *noise* if A's own runs vary there.
- A *control* is a further run of A, which shows what varies.
- A real difference is *compatible* or *breaking*, for a client that was written for A.
- A *trial* runs one step while something is made to go wrong.
- A *recording* is a scenario that `serve --record` makes of real calls.
"""
