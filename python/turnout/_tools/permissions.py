"""Keeps what is made from a file from being more readable than that file."""

import os
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

_EVERYONE = 0o777


class Originals:
    """The files that a copy was made from, and the folders that one must enter to read them."""

    def __init__(self, paths: Sequence[Path], ignored_folders: Collection[Path] | None) -> None:
        """The modes of `ignored_folders` do not restrict the copy. None ignores every folder."""
        files = {path.resolve() for path in paths}
        folders = {folder for path in files for folder in path.parents}
        folders -= folders if ignored_folders is None else set(ignored_folders)
        self._states = [path.stat() for path in files | folders]

    def allowed_bits(self, group: int) -> int:
        """The mode bits that a copy may have if it belongs to `group`."""
        allowed = _EVERYONE
        for state in self._states:
            need = stat.S_IXOTH if stat.S_ISDIR(state.st_mode) else stat.S_IROTH
            members, others = state.st_mode >> 3 & need, state.st_mode & need
            if not (members and others):
                allowed &= ~stat.S_IRWXO
                if not (members and state.st_gid == group):
                    allowed &= ~stat.S_IRWXG
        return allowed

    def are_open_to(self, user: int) -> bool:
        owners = {state.st_uid for state in self._states}
        return owners == {user} or self.allowed_bits(-1) == _EVERYONE


def restrict(copy: Path, originals: Originals, replaced: Path | None = None) -> bool:
    """Narrows the mode of `copy`, and returns whether `originals` required that.

    A copy that replaces a file also takes that file's mode, and its owner where that is allowed.
    """
    mode = stat.S_IMODE(copy.stat().st_mode)
    if replaced is not None:
        before = replaced.stat()
        for user in (-1, before.st_uid if originals.are_open_to(before.st_uid) else -1):
            with suppress(OSError):
                os.chown(copy, user, before.st_gid)
        mode = before.st_mode & 0o666 & Originals([replaced], None).allowed_bits(copy.stat().st_gid)
    kept = mode & (originals.allowed_bits(copy.stat().st_gid) | ~_EVERYONE)
    if kept != stat.S_IMODE(copy.stat().st_mode):
        copy.chmod(kept)
    return kept != mode
