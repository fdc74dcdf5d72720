"""The running gateway: built from settings, reloaded and drained. It joins the two eras.

From the outside in:

- `commands/`: what each command does, once `gateway.cli` has read its flags.
- `gateway.py`: a whole gateway, which is the listeners around a core.
- `core.py`: all that outlasts a reload, such as the store and the sessions, and the generation in force.
- `generation.py`: all that one set of settings becomes.
- `mounts/`: one public endpoint of a generation, and the servers behind it.
"""
