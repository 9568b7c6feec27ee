"""Takes the network, and files outside a scratch folder, from a process that is about to run a candidate."""

import contextlib
import ctypes
import os
import resource
import signal
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from evaluator.shared.messages import LANDLOCK, NAMESPACES

LIBC = ctypes.CDLL(None, use_errno=True)
MAX_FILE_BYTES = 2**31

NEW_USER, NEW_NETWORK = 0x10000000, 0x40000000
SET_PDEATHSIG, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 1, 36, 38
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446

WRITE_FILE, READ_FILE, REFER, TRUNCATE = 1 << 1, 1 << 2, 1 << 13, 1 << 14
MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
DEVICES = ("null", "zero", "nvidia*", "dri", "dxg", "shm")


def prctl(option: int, argument: int) -> None:
    LIBC.prctl(option, *(ctypes.c_ulong(n) for n in (argument, 0, 0, 0)))


def die_with_parent() -> None:
    prctl(SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """A process that leaves its group and loses its parent becomes our child, so that we can end it."""
    prctl(SET_CHILD_SUBREAPER, 1)


def contain(wanted: Sequence[str], writable: Sequence[str], hidden: Sequence[str]) -> list[str]:
    """Returns the protections that this system allowed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # already lower
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    on = []
    if NAMESPACES in wanted and leave_network():
        on.append("no network")
    if LANDLOCK in wanted and (abi := restrict_files(list(map(Path, writable)), list(map(Path, hidden)))):
        on += ["writes only to scratch", "no reads of home or workspace"]
        on += (["no TCP"] if abi >= 4 else []) + (["no signals to other processes"] if abi >= 6 else [])
    return on


def leave_network() -> bool:
    uid, gid = os.getuid(), os.getgid()
    if LIBC.unshare(NEW_USER | NEW_NETWORK):
        return not LIBC.unshare(NEW_NETWORK)
    with contextlib.suppress(OSError):  # some systems give a namespace but no say in it; the network is gone anyway
        for name, text in [("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")]:
            Path("/proc/self", name).write_text(text)
    return True


def all_but(folder: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Landlock only grants, so hiding a folder means granting everything beside it and beside its parents."""
    if not any(folder in path.parents for path in hidden):
        yield folder
        return
    with contextlib.suppress(OSError):
        for entry in list(folder.iterdir()):
            if entry not in hidden and not entry.is_symlink():
                yield from all_but(entry, hidden)


def toolchain() -> list[Path]:
    """Python, its packages and the compilers, which may well lie in the home folder or the workspace."""
    paths = [sys.prefix, sys.base_prefix, *sys.path, str(Path(__file__).parent.parent)]
    for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "PYTHONPYCACHEPREFIX"):
        paths += os.environ.get(name, "").split(os.pathsep)
    return [Path(path).resolve() for path in paths if path]


def restrict_files(writable: list[Path], hidden: list[Path]) -> int:
    """Returns the version of Landlock that was applied, or 0."""
    abi = LIBC.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if abi < 2:  # the first version forbids every move between folders, which compilers need
        return 0
    on_files = READ_FILE | WRITE_FILE | TRUNCATE * (abi >= 3)
    everything = on_files | MAKE_AND_REMOVE | REFER
    handled = struct.pack("QQQ", everything, 3 * (abi >= 4), 2 * (abi >= 6))  # files; TCP; signals
    ruleset = LIBC.syscall(CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    if ruleset < 0:
        return 0

    def grant(path: Path, access: int) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", access if path.is_dir() else access & on_files, descriptor)
            LIBC.syscall(ADD_RULE, ruleset, 1, rule, 0)
            os.close(descriptor)

    hidden = [path.resolve() for path in hidden if path.resolve() != Path("/")]
    tools = [path for path in toolchain() if not any(path == each or path in each.parents for each in hidden)]
    for path in [*all_but(Path("/"), hidden), *tools, Path.cwd().parent]:
        grant(path, READ_FILE)
    for device in (device for pattern in DEVICES for device in Path("/dev").glob(pattern)):
        for path in all_but(device, hidden):
            grant(path, everything)
    grant(Path("/proc"), on_files)  # CUDA names its threads there, and does not start if it can't
    for path in writable:
        grant(path, everything)
    prctl(SET_NO_NEW_PRIVS, 1)
    failed = LIBC.syscall(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return 0 if failed else abi
