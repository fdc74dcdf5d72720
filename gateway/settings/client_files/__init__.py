"""The files in which MCP clients list their servers, in each client's dialect.

Any value in such a file may be a secret, so messages name keys and variables and never quote a value.
"""
