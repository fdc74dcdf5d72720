"""The running gateway: built from settings, reloaded and drained.

From the outside in:

- `supervisor.py` and `worker.py`: several gateways on one port.
- `gateway.py`: a whole gateway, which is the listeners around a core.
- `core.py`: all that outlasts a reload, such as the store and the adapter, and the generation in force.
- `generation.py`: all that one set of settings becomes.
- `mounts/`: one public endpoint of a generation, and the servers behind it.
"""
