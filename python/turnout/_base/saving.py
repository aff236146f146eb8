"""Saves a file whole or not at all, and keeps signals from cutting a clean-up short."""

import errno
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Ends the name of what is still being written. The next run removes what a killed one left.
PARTIAL = ".partial-turnout"
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def _on_stop(handler: Callable[[int], object]) -> Iterator[None]:
    """Handles the signals to stop, in the main thread only, unless ignored as under nohup."""
    with ExitStack() as restore:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, previous)
                signal.signal(number, lambda received, _: handler(received))
        yield


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """A request to stop unwinds the stack, so that `finally` blocks run."""
    with _on_stop(lambda number: sys.exit(128 + number)):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A request to stop takes effect after the block."""
    received: list[int] = []
    try:
        with _on_stop(received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def _replace(path: Path, data: bytes, mode: int) -> None:
    partial, existed = path.with_name(f".{path.name}{PARTIAL}"), path.exists()
    partial.unlink(missing_ok=True)
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if existed else mode)
    try:
        with open(descriptor, "wb") as file:
            if existed:
                os.fchown(descriptor, path.stat().st_uid, path.stat().st_gid)
                shutil.copystat(path, partial)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _rewrite(path: Path, data: bytes) -> None:
    def put(content: bytes) -> None:
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()

    before = path.read_bytes()
    try:
        put(data)
    except OSError:
        put(before)  # The file still has its blocks, so this works on a full disk.
        raise


def is_writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    folder = Path(os.path.realpath(path)).parent
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def save_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """A file that exists keeps its mode, its owner and links to it. `mode` is for a new one."""
    if path.exists() and not (path.is_file() and is_writable(path)):
        path.write_bytes(data)  # This works for a pipe or a device, and raises for the rest.
        return
    target = Path(os.path.realpath(path))
    try:
        with uninterrupted():
            try:
                _replace(target, data, mode)
            except OSError as error:
                # The file is a mount point, or it or its folder belongs to someone else.
                fixed = error.errno in (errno.EBUSY, errno.EROFS, errno.EACCES, errno.EPERM)
                if not (fixed and target.exists()):
                    raise
                _rewrite(target, data)
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror}") from error
