"""Models that vLLM's own loader builds in this process, as any one of several ranks."""

import contextlib
import functools
import tempfile

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator
from vllm.platforms import current_platform

DEVICE = torch.device("cuda:0" if current_platform.is_cuda() else "cpu")
UNITS = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
MEMBERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@functools.cache
def join_a_group_of_one():
    with set_current_vllm_config(
        VllmConfig()
    ):  # That of a dense model would leave out the group for experts.
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel(backend="gloo")


class Rank:
    def __init__(self, folder, rank=0, ranks=1, **options):
        self.rank, self.ranks = rank, ranks
        self.config = EngineArgs(
            model=str(folder), skip_tokenizer_init=True, enforce_eager=True, **options
        ).create_engine_config()
        with self.current():
            self.model = get_model(vllm_config=self.config)
        self.layers = {
            name: module for name, module in self.model.named_modules() if name.endswith(("_proj", "lm_head"))
        }

    @contextlib.contextmanager
    def current(self):
        with set_current_vllm_config(self.config), pytest.MonkeyPatch.context() as patch:
            join_a_group_of_one()
            for group in (get_tp_group(), get_ep_group()):
                patch.setattr(group, "rank_in_group", self.rank)
                patch.setattr(group, "world_size", self.ranks)
            yield

    def reload(self, folder):
        with self.current(), torch.device(DEVICE):
            start_reload(self.model)
            self.model.load_weights(safetensors_weights_iterator([str(folder / "model.safetensors")], False))
            finish_reload(self.model, self.config.model_config, DEVICE)

    def apply(self, name, x, with_bias=True):
        """The layer's result before any sum over ranks."""
        layer = self.layers[name]
        return layer.quant_method.apply(layer, x, getattr(layer, "bias", None) if with_bias else None)

    def runs_on_garfish(self, name):
        layer = self.layers[name]
        x = random_input(1, layer.input_size_per_partition, layer.params_dtype)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self.apply(name, x)
        return any(event.name == "garfish::linear" for event in profile.events())

    def assert_right(self, weights, checkpoint_format):
        """Each layer gives this rank's part of the product, to within the rounding of weights and result."""
        checked = 0
        for name in self.layers:
            parent, _, leaf = name.rpartition(".")
            members = [f"{parent}.{each}" for each in MEMBERS[leaf]] if leaf in MEMBERS else [name]
            if members[0] not in weights:
                continue
            if leaf in ("o_proj", "down_proj"):
                matrix, bias = weights[name]
                matrix, bias = matrix.chunk(self.ranks, 1)[self.rank], bias
            else:
                shards = [[part.chunk(self.ranks)[self.rank] for part in weights[each]] for each in members]
                matrix, bias = map(torch.cat, zip(*shards, strict=True))
            assert self.runs_on_garfish(name), name
            for tokens in (1, 19):
                x = random_input(tokens, matrix.shape[1], checkpoint_format.dtype)
                exact = checkpoint_format.round_input(x.cpu()) @ matrix.T
                assert relative_error(self.apply(name, x, with_bias=False), exact) <= 3 * UNITS[x.dtype], name
                assert relative_error(self.apply(name, x), exact + bias) <= 3 * UNITS[x.dtype], name
            checked += len(members)
        assert checked == len(weights)


def random_input(tokens, inputs, dtype):
    return torch.randn(tokens, inputs, generator=torch.Generator().manual_seed(tokens)).to(DEVICE, dtype)


def relative_error(y, exact):
    return ((y.double().cpu() - exact.double().cpu()).norm() / exact.double().norm().cpu()).item()
