"""A child and all that it starts, on Windows: a job object, which ends if the gateway dies."""

import ctypes
import errno
import os
import re
import sys
from asyncio import windows_utils
from collections.abc import Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from subprocess import PIPE, list2cmdline

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_CREATE_NO_WINDOW = 0x08000000
_KILL_ON_JOB_CLOSE = 0x2000
_EXTENDED_LIMIT_INFORMATION = 9

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class ProcessTree:
    """A process with pipes, in a job of its own: launchers such as npx leave grandchildren."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        program = _find_program(argv[0], env, cwd or Path.cwd())
        # The process is suspended until it is in the job, so that nothing it starts escapes.
        flags = _CREATE_SUSPENDED | _CREATE_NO_WINDOW
        self.root = windows_utils.Popen(
            _command_line(program, argv[1:]),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
            cwd=cwd,
            creationflags=flags,
        )
        process = wintypes.HANDLE(self.root._handle)  # type: ignore[attr-defined]
        self._job: wintypes.HANDLE | None = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        if not (
            _kernel.SetInformationJobObject(
                self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            and _kernel.AssignProcessToJobObject(self._job, process)
        ):
            problem = ctypes.WinError(ctypes.get_last_error())
            self.root.kill()
            self.kill()
            raise problem
        ctypes.windll.ntdll.NtResumeProcess(process)

    def terminate(self) -> None:
        """The same as `kill`: Windows has no gentler signal for a process without a console."""
        self.kill()

    def is_gone(self) -> bool:
        return self._job is None

    def kill(self) -> None:
        if self._job is not None:
            _kernel.CloseHandle(self._job)
            self._job = None


def _command_line(program: str, arguments: Sequence[str]) -> str:
    """A batch file, as npx is, runs in cmd.exe, which would take the `&` of a URL for a second command."""
    if not program.lower().endswith((".bat", ".cmd")):
        return list2cmdline([program, *arguments])
    shell = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    return f'"{shell}" /d /v:off /s /c "{" ".join(map(_quote_for_cmd, [program, *arguments]))}"'


def _quote_for_cmd(argument: str) -> str:
    if re.fullmatch(r"[\w@./:\\+-]+", argument):
        return argument
    if "\n" in argument or "\r" in argument:
        raise ValueError("a batch file cannot take an argument with a line break")
    # Backslashes are doubled before a quote, for the program that the batch file passes the argument to.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", argument).replace('"', '""') + '"'


def _find_program(name: str, env: Mapping[str, str], cwd: Path) -> str:
    """Find `npx.cmd` for `npx`. CreateProcess tries only `.exe`, and ignores the child's PATH and folder."""
    suffixes = [each for each in env.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";") if each]
    names = [name] if name.lower().endswith(tuple(suffixes)) else [name + suffix for suffix in suffixes]
    folders = [""] if os.path.dirname(name) else [*filter(None, env.get("PATH", "").split(";")), ""]
    for folder in folders:
        for each in names:
            if os.path.isfile(path := cwd / folder.strip('"') / each):
                return str(path.absolute())
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
