"""What the plugin cannot do is refused by name, before anything is loaded or changed."""

import re
from unittest import mock

import pytest
import torch
from serving import check_experts, configure, layer_of, loaded, started

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, models

TWO_REPLICAS = {"data_parallel_size": 2, "enable_expert_parallel": True}
OPTIONS = {
    "--load-format dummy": {"load_format": "dummy"},
    "--load-format sharded_state": {"load_format": "sharded_state"},
    "--dtype float32": {"dtype": "float32"},
    "--enable-lora": {"enable_lora": True},
    "--cpu-offload-gb": {"cpu_offload_gb": 1},
    "--offload-group-size": {"offload_group_size": 2},
    "--weight-transfer-config": {"weight_transfer_config": {"backend": "nccl"}},
    "--monokernel": {"kernel_config": {"monokernel": True}},
    "--quantization-config with moe": {"quantization_config": {"moe": "fp8_per_tensor"}},
    "--enable-eplb": TWO_REPLICAS | {"enable_eplb": True},
    **{
        f"--all2all-backend {name}": TWO_REPLICAS | {"all2all_backend": name}
        for name in ("deepep_high_throughput", "deepep_low_latency", "flashinfer_nvlink_two_sided")
    },
}


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.tiny_model().bfloat16().save_pretrained(folder)
    return folder


def refused(feature):
    return pytest.raises(ValueError, match=re.escape(f"turnout does not support {feature}"))


def refuses(rank, size, folder, feature, options):
    from vllm.platforms import current_platform

    # Without a GPU, vLLM would refuse expert load balancing first.
    with mock.patch.object(current_platform, "supports_eplb", lambda: True), refused(feature):
        configure(folder, **options)


@pytest.mark.parametrize("feature", OPTIONS)
def test_options(ranks, folder, feature):
    ranks.run(1, refuses, folder, feature, OPTIONS[feature])


def test_gpt_oss_in_16_bits(ranks, tmp_path):
    models.tiny_model("gpt_oss", head_dim=64).bfloat16().save_pretrained(tmp_path)
    ranks.run(1, refuses, tmp_path, "gpt-oss in 16 bits", {})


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


def keeps_its_weights(rank, size, folder):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
    from vllm.model_executor.model_loader.reload import inplace

    floats = folders.read(folder)[1]
    zeros = [(name, torch.zeros_like(tensor)) for name, tensor in floats.items()]
    experts = [(name.removeprefix("model."), zero) for name, zero in zeros if "experts" in name]
    with loaded(folder) as model:
        config, loader = get_current_vllm_config(), get_bound_model_loader(model)
        before = {name: parameter.clone() for name, parameter in model.named_parameters()}
        for reload in (
            lambda: inplace.reload_weights(config, model, None, None, True),
            lambda: inplace.reload_weights(config, model, iter(zeros), None, True),
            lambda: model.load_weights(zeros),
            lambda: model.model.load_weights(experts),
        ):
            with refused("reloading weights"):
                reload()
        # A worker tells the loader before it frees anything.
        with refused("sleep level 2"):
            loader.on_sleep(2)
        loader.on_sleep(1)
        torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
        stem = "model.layers.0.mlp.experts"
        check_experts(model.model.layers[0].mlp.experts, layer_of(floats, stem, 4))


def test_reloading_and_deep_sleep(ranks, folder):
    ranks.run(1, keeps_its_weights, folder)
