"""The gateway and its modern (2026-07-28) side. Only `app` and `cli` import the legacy adapter."""
