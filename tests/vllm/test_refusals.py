"""What the plugin cannot do is refused by name, before anything is loaded or changed."""

import re
from unittest import mock

import pytest
from serving import configure, started

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, formats, models

TWO_REPLICAS = {"data_parallel_size": 2, "enable_expert_parallel": True}
OPTIONS = {
    "--load-format sharded_state": {"load_format": "sharded_state"},
    "--dtype float32": {"dtype": "float32"},
    "--enable-lora": {"enable_lora": True},
    "the weight transfer backend sparse_nccl": {
        "weight_transfer_config": {"backend": "sparse_nccl"}
    },
    "--offload-group-size": {"offload_group_size": 2},
    "--monokernel": {"kernel_config": {"monokernel": True}},
    "--quantization-config with moe": {"quantization_config": {"moe": "fp8_per_tensor"}},
    "--all2all-backend moonep": TWO_REPLICAS | {"all2all_backend": "moonep"},
}


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.tiny_model().bfloat16().save_pretrained(folder)
    return folder


def refused(feature):
    return pytest.raises(ValueError, match=re.escape(f"turnout does not support {feature}"))


def refuses(rank, size, folder, feature, options):
    with refused(feature):
        configure(folder, **options)


@pytest.mark.parametrize("feature", OPTIONS)
def test_options(ranks, folder, feature):
    ranks.run(1, refuses, folder, feature, OPTIONS[feature])


def test_dummies_for_a_config_that_leaves_the_layout_open(ranks, folder, tmp_path):
    config, tensors, _ = folders.quantized(folder, *formats.FORMATS["gptq4"])
    config["quantization_config"]["dynamic"] = {".*down_proj": {"bits": 8}}
    model, options = folders.write(tmp_path, config, tensors), {"load_format": "dummy"}
    ranks.run(1, refuses, model, "--load-format dummy for this gptq config", options)


def takes_ampere_and_later(rank, size, folder):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def gpu(*capability):
        found = DeviceCapability(*capability)
        return mock.patch.object(current_platform, "get_device_capability", lambda *_, **__: found)

    for major, minor in ((7, 0), (7, 5)):
        with gpu(major, minor), refused(f"a GPU of compute capability {major}.{minor}"):
            configure(folder)
    for capability in ((8, 0), (8, 9), (10, 0), (12, 0)):
        with gpu(*capability):
            configure(folder)
    with gpu(9, 0):
        config = configure(folder, **TWO_REPLICAS)
    assert config.parallel_config.all2all_backend == "allgather_reducescatter"

    config = configure(folder)
    config.load_config.device = "cuda"  # Which this process cannot use.
    with started(config) as load, pytest.raises(RuntimeError, match=r"CUDA|GPU") as error:
        load()
    assert "describe" in [entry.name for entry in error.traceback]


def test_gpus(ranks, folder):
    ranks.run(1, takes_ampere_and_later, folder)


def checks_the_version(rank, size, folder):
    with mock.patch("vllm.__version__", "0.36.0"):
        configure(folder, None)
        with pytest.raises(RuntimeError, match=r"vLLM is 0\.36\.0.*install vllm==0\.35\.0"):
            configure(folder)
    with mock.patch("vllm.__version__", "0.35.1"), pytest.warns(match=r"tested only with 0\.35\.0"):
        configure(folder)


def test_other_versions_of_vllm(ranks, folder):
    ranks.run(1, checks_the_version, folder)
