"""A file is saved whole or not at all."""

import errno
import os
import resource
import signal
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from turnout._base.saving import exit_on_signals, save_file, uninterrupted


@contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def mount_point(*_):
    raise OSError(errno.EBUSY, "Device or resource busy")


def read_only_folder(*_):
    raise OSError(errno.EACCES, "Permission denied")


@pytest.mark.parametrize(
    "obstacle", [None, (Path, "replace", mount_point), (os, "open", read_only_folder)]
)
def test_a_file_keeps_its_links_and_rights_and_survives_a_full_disk(
    tmp_path, monkeypatch, obstacle
):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"earlier")
    file.chmod(0o640)
    link.symlink_to(file)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = file.stat()
    (tmp_path / ".file.partial-turnout").write_bytes(b"left by a run that was killed")
    with monkeypatch.context() as patch:
        if obstacle:
            patch.setattr(*obstacle)
        with pytest.raises(OSError, match="link could not be written: File too large"), disk_of(10):
            save_file(link, b"x" * 100)
        assert file.read_bytes() == b"earlier"
        save_file(link, b"new")
    after = file.stat()
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert (after.st_mode, *after[4:6]) == (before.st_mode, before.st_uid, before.st_gid)
    assert sorted(tmp_path.iterdir()) == [file, link]


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_file(pipe, b"cases")
        assert reader.read() == b"cases" and stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_signal_waits_for_the_end_of_a_clean_up():
    steps = []
    with pytest.raises(SystemExit) as stop, exit_on_signals(), uninterrupted():
        signal.raise_signal(signal.SIGTERM)
        steps.append("finished")
    assert steps == ["finished"] and stop.value.code == 128 + signal.SIGTERM


def test_nohup_is_respected():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exit_on_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)
