"""Models by name, from a hub and from its cache."""

import multiprocessing
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from kit import folders, gguf_files
from kit.hub import Hub, connect, final_norm
from kit.models import tiny_model

from turnout import CheckpointError


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def load(hub, tmp_path_factory):
    context, home = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("home")
    with ProcessPoolExecutor(1, context, connect, (hub.server_port, home)) as client:
        yield lambda *names, **options: client.submit(final_norm, *names, **options).result()


def norm_in(folder):
    return folders.read(folder)[1]["model.norm.weight"].tolist()


@pytest.mark.parametrize("subfolder", ["", "runs/last"])
@pytest.mark.parametrize("first", ["transformers", "turnout"])
def test_each_library_loads_the_others_cache_offline(hub, load, tmp_path, first, subfolder):
    tiny_model().save_pretrained(tmp_path / subfolder, max_shard_size="1MB")
    (tmp_path / subfolder / "params.json").write_text("{}")
    name, expected = hub.publish(tmp_path), norm_in(tmp_path / subfolder)
    assert load(first, name, subfolder=subfolder) == expected
    hub.downloads.clear()
    for library in ("turnout", "transformers"):
        assert load(library, name, subfolder=subfolder, local_files_only=True) == expected
    assert not hub.downloads


def test_the_parts_of_one_gguf_file_are_downloaded(hub, load, tmp_path):
    expected = gguf_files.save(tmp_path / "chosen.gguf", split_max_tensors=20).model.norm.weight
    parts = sorted(path.name for path in tmp_path.iterdir())
    gguf_files.save(tmp_path / "other.gguf")
    name = hub.publish(tmp_path)
    assert load("turnout", name, gguf_file=parts[0], dtype="float32") == expected.tolist()
    assert sorted(hub.downloads) == parts and len(parts) == 2
    with pytest.raises(CheckpointError, match=r"absent\.gguf could not be fetched"):
        load("turnout", name, gguf_file="absent.gguf")
    with pytest.raises(CheckpointError, match=r"is in GGUF; .* as gguf_file"):
        load("turnout", name)


def test_only_the_chosen_weights_are_downloaded(hub, load, saved, tmp_path):
    shutil.copytree(saved(), tmp_path, dirs_exist_ok=True)
    other = tiny_model()
    other.model.norm.weight.add_(1)
    other.save_pretrained(tmp_path, variant="tuned")
    torch.save(other.state_dict(), tmp_path / "pytorch_model.bin")
    name = hub.publish(tmp_path)
    for options, file, expected in (
        ({}, "model.safetensors", norm_in(saved())),
        ({"variant": "tuned"}, "model.tuned.safetensors", other.model.norm.weight.tolist()),
        ({"use_safetensors": False}, "pytorch_model.bin", other.model.norm.weight.tolist()),
    ):
        hub.downloads.clear()
        assert load("turnout", name, **options) == expected
        assert [f for f in hub.downloads if f.endswith((".bin", ".safetensors"))] == [file]


def test_autogptqs_file_name(hub, load, saved, tmp_path):
    write = folders.write(tmp_path, *folders.read(saved()))
    (write / "model.safetensors").rename(write / "gptq_model-4bit-128g.safetensors")
    name = hub.publish(tmp_path)
    for offline in (False, True):
        assert load("turnout", name, local_files_only=offline) == norm_in(saved())


def test_the_hubs_reason_is_given(hub, load, saved):
    name, gated = hub.publish(saved()), hub.publish(saved())
    hub.gated.add(gated)
    for model, options, words in (
        (gated, {}, "gated"),
        ("tests/absent", {}, "Repository Not Found"),
        (name, {"revision": "v9"}, "Revision Not Found"),
        (name, {"local_files_only": True}, "local_files_only"),
    ):
        with pytest.raises(CheckpointError, match=words):
            load("turnout", model, **options)


def test_what_cannot_load_downloads_no_weights(hub, load, saved, tmp_path):
    with pytest.raises(ValueError, match="device is cuda:99"):
        load("turnout", hub.publish(saved()), device="cuda:99")
    assert not hub.downloads
    shutil.copytree(saved(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"adapter_config\.json has no peft_type"):
        load("turnout", hub.publish(tmp_path))
    assert "model.safetensors" not in hub.downloads


def test_two_sets_of_weights_are_refused(hub, load, saved, tmp_path):
    other = tiny_model()
    other.model.norm.weight.add_(1)
    other.save_pretrained(tmp_path, max_shard_size="1MB")
    shutil.copy(saved() / "model.safetensors", tmp_path)
    with pytest.raises(CheckpointError, match="two different sets of weights"):
        load("turnout", hub.publish(tmp_path))
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert load("turnout", hub.publish(tmp_path)) == norm_in(saved())
