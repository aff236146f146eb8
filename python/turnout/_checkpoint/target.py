"""Writes a checkpoint into a folder whole or not at all, and leaves the user's other files alone.

Everything is written in a partial folder first, which holds:

    new/      the checkpoint
    old/      the files that it replaces, while they are being replaced
    moving/   an empty file for each of new/, so that a move can be undone after any crash
"""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from transformers import tokenization_utils_base as tokenization
from transformers import utils
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils import CONFIG_NAME, hub
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from turnout._base.saving import PARTIAL, uninterrupted
from turnout._checkpoint.files import read_json
from turnout._checkpoint.methods import CONFIG_FILES

# These can name code in an `auto_map`.
_CONFIGS = (
    tokenization.TOKENIZER_CONFIG_FILE,
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
)
_GENERATE = "custom_generate/generate.py"
_VOCABULARIES = (
    tokenization.FULL_TOKENIZER_FILE,
    tokenization.SPECIAL_TOKENS_MAP_FILE,
    tokenization.ADDED_TOKENS_FILE,
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "spiece.model",
    "sentencepiece*.model",
    "spm.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_LEGAL = ("LICEN[SC]E", "LICEN[SC]E-*", "MODEL_LICENSE", "NOTICE", "USE_POLICY", "USAGE_POLICY")
_PATTERNS = (
    *_CONFIGS,
    *_VOCABULARIES,
    *(name + suffix for name in _LEGAL for suffix in ("", ".txt", ".md")),
    utils.GENERATION_CONFIG_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    hub.CHAT_TEMPLATE_FILE,
    hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    f"{hub.CHAT_TEMPLATE_DIR}/*.jinja",
    _GENERATE,
    "custom_generate/requirements.txt",
    # How sentence-transformers and vLLM pool an embedding model's output.
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_Pooling/config.json",
)


def _named_code(config: Path) -> Iterator[str]:
    """The files that `auto_map` names, but those with `--`, which are in other repositories."""
    entries = read_json(config).get("auto_map") if config.is_file() else None
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for reference in entry if isinstance(entry, list) else [entry]:
            if match := re.fullmatch(r"(?!.*--)((?:[\w-]+/)*[\w-]+)\.\w+", str(reference)):
                yield f"{match[1]}.py"


def _imports(folder: Path, name: str) -> Iterator[str]:
    try:
        modules = get_relative_imports(folder / name)
    except UnicodeDecodeError as error:
        raise ValueError(f"{folder / name} is not in UTF-8; save it so") from error
    for module in modules:
        if re.fullmatch(r"\w+(\.\w+)*", module):
            yield str(Path(name).parent / f"{module.replace('.', '/')}.py")


def find_companions(
    folder: Path, fetch: Callable[[Sequence[str]], None] = lambda patterns: None
) -> list[str]:
    """The files that a model needs beside its config and its weights, as paths within `folder`.

    `fetch` downloads the files that match patterns, for a Hub model.
    """
    found: set[str] = set()

    def take(*patterns: str) -> list[str]:
        if patterns:
            fetch(patterns)
        paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        new = {str(path.relative_to(folder)) for path in paths} - found
        found.update(new)
        return sorted(new)

    def take_code(*names: str) -> list[str]:
        """Takes these source files and, recursively, the ones that they import."""
        new = take(*names)
        imported = [module for name in new for module in _imports(folder, name)]
        return new + take_code(*imported) if imported else new

    if _GENERATE in take(*_PATTERNS):
        take_code(*_imports(folder, _GENERATE))
    for config in (*_CONFIGS, utils.CONFIG_NAME):
        code = take_code(*_named_code(folder / config))
        if config == tokenization.TOKENIZER_CONFIG_FILE:  # Its code names its vocabulary files.
            text = "".join((folder / name).read_text(encoding="utf-8") for name in code)
            take(*re.findall(r"""["'](\w[\w.-]*\.(?:json|txt|model|vocab|bpe))["']""", text))
    return sorted(found - {utils.CONFIG_NAME})


_SHARD = f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}"
_WEIGHTS = [
    pattern
    for stem, suffix in (
        ("model", ".safetensors"),
        ("pytorch_model", ".bin"),
        ("consolidated", ".safetensors"),  # Mistral's own format, which vLLM prefers.
    )
    for pattern in (stem + suffix, stem + _SHARD + suffix, f"{stem}{suffix}.index.json")
] + ["gptq_model*.safetensors"]


def weight_files(folder: Path) -> list[Path]:
    """Every set of weights in the folder that a loader might take, with their indexes."""
    paths = {path for pattern in _WEIGHTS for path in folder.glob(pattern)}
    names = [read_json(folder / CONFIG_NAME).get("transformers_weights")]
    for index in [path for path in paths if path.suffix == ".json"]:
        with suppress(ValueError, AttributeError):  # A damaged index names nothing.
            names += read_json(index).get("weight_map", {}).values()
    named = (path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    paths.update(path for path in named if path.name in names)
    return sorted(path for path in paths if path.is_file())


def _replaced_files(out: Path, overwrite: bool) -> list[str]:
    """The files of the checkpoint in `out`. Raises if the folder may not be written."""
    if not os.path.lexists(out):
        return []
    if out.is_dir() and {path.name for path in out.iterdir()} <= {PARTIAL, "lost+found"}:
        return []
    weights = []
    with suppress(ValueError):
        if isinstance(read_json(out / CONFIG_NAME).get("model_type"), str):
            weights = [path.name for path in weight_files(out)]
    if not weights:
        raise ValueError(f"{out} exists and is not a checkpoint; choose a new or an empty folder")
    if not overwrite:
        raise ValueError(f"{out} exists; choose another folder, or pass --overwrite to replace it")
    if (out / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"{out} also holds an adapter, which transformers would apply to the new model; move "
            "it away, or choose another folder"
        )
    settings = [*CONFIG_FILES, *["params.json"] * any("consolidated" in name for name in weights)]
    others = [name for name in settings if (out / name).is_file()] + find_companions(out)
    # Where a subfolder is a symbolic link, replace the link and leave its target alone.
    linked = {name: [p for p in Path(name).parents if (out / p).is_symlink()] for name in others}
    others = [str(links[-1]) if links else name for name, links in linked.items()]
    return list(dict.fromkeys([CONFIG_NAME, *weights, *others]))


def _files(folder: Path) -> list[str]:
    """Sorted with the config last, so that no loader accepts a half-moved checkpoint."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted((str(path.relative_to(folder)) for path in paths), key=CONFIG_NAME.__eq__)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Target:
    """The folder that gets a checkpoint. One that exists is filled, never replaced."""

    def __init__(self, out: Path, overwrite: bool) -> None:
        self.folder, self.overwrite = Path(os.path.realpath(out)), overwrite
        beside = self.folder.parent / f"{self.folder.name}{PARTIAL}"
        # A folder that exists may be a mount point, or all that its user can write in.
        self._partial = self.folder / PARTIAL if self.folder.exists() else beside
        for abandoned in (beside, self.folder / PARTIAL):
            if abandoned.is_dir() and not abandoned.is_symlink():
                with self._locked(abandoned):
                    self._clean_up(abandoned)

    @contextmanager
    def _locked(self, partial: Path) -> Iterator[None]:
        descriptor = os.open(partial, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"another run is writing {self.folder}; wait for it, or choose another folder"
                ) from None
            yield
        finally:
            os.close(descriptor)

    def _clean_up(self, partial: Path) -> None:
        """Unless the new config is in place, this first undoes every move."""
        new, old, moving = (partial / name for name in ("new", "old", "moving"))
        with uninterrupted():
            names = _files(moving) + _files(old)
            # Another user could plant a partial folder beside ours, so move nothing from theirs.
            is_ours = partial.parent == self.folder or partial.stat().st_uid == os.geteuid()
            if is_ours and (new / CONFIG_NAME).exists():
                moved = [name for name in _files(moving) if not (new / name).exists()]
                _move([name for name in moved if (self.folder / name).exists()], self.folder, new)
                for link in (name for name in _files(old) if (old / name).is_symlink()):
                    _remove_empty([self.folder / link])
                _move(_files(old), old, self.folder)
            _remove_empty(self.folder / p for name in names for p in Path(name).parents[:-1])
            if moving.exists():
                shutil.rmtree(moving)
            shutil.rmtree(partial)

    def check(self, source: Path | None = None, names: Sequence[str] = ()) -> list[str]:
        """Returns the files that would be replaced. `names` are to be written from `source`."""
        if source is not None and source.resolve().is_relative_to(self.folder):
            raise ValueError(
                f"{self.folder} holds the model that is being read; choose another folder"
            )
        replaced = _replaced_files(self.folder, self.overwrite)
        nearest = next(folder for folder in self._partial.parents if os.path.lexists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ValueError(f"{nearest} is not a folder that you may write in; choose another")
        paths = {self.folder / name for name in replaced}
        for path in source.iterdir() if source else ():
            if Path(os.path.realpath(path)) in paths:
                raise ValueError(f"{path} is a link into {self.folder}; choose another folder")
        for name in names:
            parts = {name, *map(str, Path(name).parents)}
            if os.path.lexists(self.folder / name) and parts.isdisjoint(replaced):
                raise ValueError(
                    f"{self.folder / name} is not part of the checkpoint there, and the new one "
                    "has a file of that name; move it away, or choose another folder"
                )
        return replaced

    def _commit(self, new: Path) -> None:
        names = _files(new)
        for name in names:
            _sync(new / name)
        if not self.folder.exists():
            new.rename(self.folder)
            return
        replaced = self.check(names=names)
        for name in names:
            (self._partial / "moving" / name).parent.mkdir(parents=True, exist_ok=True)
            (self._partial / "moving" / name).touch()
        _move(replaced, self.folder, self._partial / "old")
        for name in names:
            # Made with its mode, before a file that may be private is moved into it.
            for parent in reversed(Path(name).parents[:-1]):
                (self.folder / parent).mkdir((new / parent).stat().st_mode, exist_ok=True)
        _move(names, new, self.folder)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder, whose files reach the target only when the block has finished."""
        partial = self._partial
        with ExitStack() as undo:
            with uninterrupted():
                undo.callback(_remove_empty, [p for p in partial.parents if not p.exists()])
                partial.mkdir(0o700, parents=True)
                undo.enter_context(self._locked(partial))
                undo.callback(self._clean_up, partial)
            (partial / "new").mkdir()
            yield partial / "new"
            self._commit(partial / "new")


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
    """Makes `copy` no more readable than `originals`, and returns whether they required a change.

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
