"""Which files `turnout quantize` writes, replaces and leaves alone, and who may read them."""

import fnmatch
import itertools
import json
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from kit import folders

import turnout
from turnout._checkpoint.target import Target
from turnout._tools import write

SHARD, INDEX = "model-00001-of-00001.safetensors", "model.safetensors.index.json"
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
WRITTEN = {SHARD, INDEX, "config.json", "generation_config.json", *TOKENIZER}
NEEDED = {
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "images.Own"}}',
    "images.py": "",
    "configuration_own.py": "from .base import Base\n\n\nclass OwnConfig(Base):\n    pass\n",
    "base.py": "from .root import Base\n",
    "root.py": "from transformers import Qwen3MoeConfig as Base\n",
    "tokenization_own.py": 'VOCAB_FILES_NAMES = {"vocab_file": "own_words.txt"}\n',
    "own_words.txt": "",
    "tekken.json": "{}",
    "tiktoken.model": "",
    "LICENSE.txt": "",
}
NOT_NEEDED = (
    ".credentials.json",
    "training_data.txt",
    "trainer_state.json",
    "train.py",
    "params.json",
    "elsewhere.py",
    "additional_chat_templates/notes.txt",
    "checkpoint-10/tokenizer.json",
)


@pytest.fixture(autouse=True)
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture
def model(saved, tmp_path):
    """A copy that everyone may read."""
    folder = shutil.copytree(saved(), tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def amend(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def state(folder):
    """All that a user could notice."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_uid, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def training_folder(model):
    fill(model, NEEDED | dict.fromkeys(NOT_NEEDED, "{}"))
    (model.parent / "secret.py").touch()
    code = {"AutoConfig": "configuration_own.OwnConfig", "AutoModel": "other/repo--elsewhere.Own"}
    code["AutoModelForCausalLM"] = "../secret.Own"
    amend(model / "config.json", auto_map=code, transformers_weights="model.safetensors")
    tokenizer = {"AutoTokenizer": ["tokenization_own.Own", None]}
    amend(model / "tokenizer_config.json", auto_map=tokenizer)
    return model


def test_the_output_has_what_the_model_needs_and_no_more(
    training_folder, tmp_path, command, monkeypatch
):
    out = tmp_path / "deep" / "out"
    status, printed, _ = command("quantize", training_folder, out)
    assert status == 0 and names(out.parent) == {f"out/{name}" for name in WRITTEN | set(NEEDED)}
    for name, content in NEEDED.items():
        assert (out / name).read_text() == content and name in printed
    assert "transformers_weights" not in folders.read(out)[0] and turnout.from_pretrained(out)
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    config = transformers.AutoConfig.from_pretrained(out, trust_remote_code=True)
    assert type(config).__name__ == "OwnConfig"


def test_a_hub_model_gets_the_same_files(training_folder, tmp_path, command, monkeypatch):
    snapshot = tmp_path / "cache" / ("1" * 40)
    shutil.copytree(training_folder, snapshot, ignore=lambda _, all: set(all) - WRITTEN)
    shutil.copy(training_folder / "model.safetensors", snapshot)
    snapshot.parent.chmod(0o700)

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("some/model", snapshot.name)
        for pattern in allow_patterns:
            wanted = fnmatch.filter(names(training_folder) - names(snapshot), pattern)
            fill(snapshot, {file: (training_folder / file).read_text() for file in wanted})

    checkpoint = write.Checkpoint
    monkeypatch.setattr(write, "Checkpoint", lambda name: checkpoint(snapshot))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    assert command("quantize", "some/model", tmp_path / "out")[0] == 0
    assert names(tmp_path / "out") == WRITTEN | set(NEEDED)
    assert names(snapshot).isdisjoint(NOT_NEEDED) and mode(tmp_path / "out" / SHARD) == 0o644


@pytest.mark.parametrize(
    ("closed", "bits", "expected"),
    [
        (".", 0o755, {}),
        ("chat_template.jinja", 0o600, {"chat_template.jinja": 0o600}),
        ("model.safetensors", 0o600, {SHARD: 0o600, INDEX: 0o600}),
        ("model.safetensors", 0o640, {SHARD: 0o640, INDEX: 0o640}),
        (".", 0o700, {".": 0o700} | dict.fromkeys(WRITTEN, 0o600)),
        ("..", 0o750, {".": 0o750} | dict.fromkeys(WRITTEN, 0o640)),
    ],
)
def test_nothing_becomes_more_readable(model, tmp_path, command, closed, bits, expected):
    (tmp_path / "home").mkdir()
    model, out = model.rename(tmp_path / "home" / "model"), tmp_path / "out"
    (model / closed).chmod(bits)
    status, printed, _ = command("quantize", model, out)
    assert status == 0 and ("Not everyone may read" in printed) == bool(expected)
    usual = {".": 0o755} | dict.fromkeys(WRITTEN, 0o644)
    assert {name: mode(out / name) for name in usual} == usual | expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_owners_and_groups(model, tmp_path, command):
    out = tmp_path / "out"
    assert command("quantize", model, out)[0] == 0
    for path in [out, *out.iterdir()]:
        os.chown(path, 1234, 1234)
    os.chown(model / "model.safetensors", 0, 5678)
    (model / "model.safetensors").chmod(0o640)
    assert command("quantize", model, out, "--overwrite")[0] == 0
    assert out.stat().st_uid == (out / "config.json").stat().st_uid == 1234
    assert ((out / SHARD).stat().st_uid, mode(out / SHARD)) == (0, 0o600)


@pytest.mark.parametrize("way", ["link", "current folder", "volume"])
def test_a_folder_that_exists_is_filled_not_replaced(model, tmp_path, command, monkeypatch, way):
    out = name = tmp_path / "out"
    out.mkdir()
    out.chmod(0o2770)
    if way == "link":
        (name := tmp_path / "link").symlink_to(out)
    elif way == "current folder":
        monkeypatch.chdir(out)
        name = "."
    else:
        (out / "lost+found").mkdir()
    before, beside = out.stat(), set(tmp_path.iterdir())
    for options in ([], ["--overwrite"]):
        assert command("quantize", model, name, *options)[0] == 0
        assert os.path.samestat(out.stat(), before) and mode(out) == 0o2770
        assert names(out) == WRITTEN and set(tmp_path.iterdir()) == beside


def test_overwrite_replaces_the_checkpoint_and_nothing_else(model, tmp_path, command):
    out = shutil.copytree(model, tmp_path / "out")
    mine = {"README.md": "a", "results.json": "b", "runs/log.txt": "c", "head.safetensors": "d"}
    stale = {"vocab.json": "{}", "quantize_config.json": "{}"}
    fill(out, mine | stale)
    fill(tmp_path / "templates", {"rag.jinja": "shared with other models"})
    (out / "additional_chat_templates").symlink_to(tmp_path / "templates")
    (out / "model.safetensors").chmod(0o600)
    assert command("quantize", model, out, "--overwrite")[0] == 0
    assert names(out) == WRITTEN | set(mine) and mode(out / SHARD) == 0o600
    assert all((out / name).read_text() == content for name, content in mine.items())
    assert names(tmp_path / "templates") == {"rag.jinja"}
    assert not (out / "additional_chat_templates").exists()


def test_what_is_not_a_checkpoint_to_replace_is_refused(training_folder, tmp_path, command):
    model, out = training_folder, tmp_path / "out"
    fill(tmp_path / "project", {"config.json": '{"theme": "dark"}', "model.safetensors": ""})
    fill(tmp_path / "recipe", {"config.json": '{"model_type": "qwen3_moe"}'})
    checkpoint = {"config.json": '{"model_type": "llama"}', "model.safetensors": ""}
    fill(tmp_path / "tuned", checkpoint | {"adapter_config.json": "{}"})
    fill(tmp_path / "clash", checkpoint | {"base.py": "my own work"})
    assert command("quantize", model, out)[0] == 0
    shutil.copytree(model, linked := tmp_path / "linked")
    (linked / "tokenizer.json").unlink()
    (linked / "tokenizer.json").symlink_to(out / "tokenizer.json")
    before = state(tmp_path)
    assert "--overwrite" in command("quantize", model, out)[2]
    for source, target, words in (
        (model, "project", "not a checkpoint"),
        (model, "recipe", "not a checkpoint"),
        (model, "secret.py", "not a checkpoint"),
        (model, "secret.py/out", "not a folder that you may write in"),
        (model, "tuned", "holds an adapter"),
        (model, "clash", "base.py is not part of the checkpoint"),
        (model, "model", "is being read"),
        (model, ".", "is being read"),
        (linked, "out", "is a link into"),
        (out, "new/again", "already in compressed-tensors"),
    ):
        status, _, err = command("quantize", source, tmp_path / target, "--overwrite")
        assert status == 2 and words in err
    assert state(tmp_path) == before


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP", "full disk"])
def test_a_run_that_is_stopped_changes_nothing(model, tmp_path, command, monkeypatch, stop):
    (tmp_path / "empty").mkdir()
    assert command("quantize", model, tmp_path / "old")[0] == 0
    before, limits = state(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    finish = write.Shards.finish

    def interrupt(shards):
        if stop != "full disk":
            signal.raise_signal(getattr(signal, stop))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            finish(shards)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(write.Shards, "finish", interrupt)
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # In case the tests run under nohup.
    try:
        for out in ("old", "empty", "new/folder"):
            assert command("quantize", model, tmp_path / out, "--overwrite")[0] != 0
            assert state(tmp_path) == before
    finally:
        signal.signal(signal.SIGHUP, previous)


OLD = {"config.json": '{"model_type": "old"}', "model.safetensors": "old", "vocab.json": "old"}
NEW = {"config.json": '{"model_type": "new"}', SHARD: "new", "vocab.json": "new"}
NEW["additional_chat_templates/new.jinja"] = "new"


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_replacement_that_stops_at_any_move_is_undone(tmp_path, monkeypatch, is_killed):
    """A process that is killed cleans nothing up, so the next one has to."""
    out, rename = tmp_path / "out", Path.rename
    fill(out, OLD | {"additional_chat_templates/old.jinja": "old", "notes.txt": "mine"})
    before = state(tmp_path)
    for last in itertools.count():
        moves = itertools.count()

        def stop(path, target, last=last, moves=moves):
            if next(moves) == last:
                raise Killed
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", stop)
            if is_killed:
                patch.setattr(Target, "_clean_up", lambda *_: None)
            try:
                with Target(out, overwrite=True).staged() as folder:
                    fill(folder, NEW)
                break
            except Killed:
                pass
        if is_killed:
            assert last == 0 or not (out / "config.json").exists()  # No loader takes a mixture.
            Target(out, overwrite=False)
        assert state(tmp_path) == before
    Target(out, overwrite=False)
    assert last == 8 and names(tmp_path) == {f"out/{name}" for name in [*NEW, "notes.txt"]}


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_run_removes_what_a_killed_one_left(model, tmp_path, command, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with Target(out, overwrite=False).staged() as folder:
        fill(folder, {"0.part": "half a shard"})
        assert mode(folder.parent) == 0o700
        status, _, err = command("quantize", model, out)
        assert status == 2 and "another run is writing" in err and names(folder) == {"0.part"}
        shutil.copytree(folder.parent, tmp_path / "left")
        (folder / "0.part").unlink()
    if not exists:
        out.rmdir()
    (tmp_path / "left").rename(folder.parent)
    assert command("quantize", model, out)[0] == 0
    assert sorted(tmp_path.iterdir()) == [model, out] and names(out) == WRITTEN
