"""A small dense model of each family of mixtures. tests/servers/ shows what is written of them to vLLM."""

from dataclasses import dataclass, field, replace

import expert_files as make
import numpy as np
from expert_files import NUMBERED_NAMES, USUAL_NAMES, Mixture
from model_files import gaussian

MLP = "gate_proj up_proj down_proj"
ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"


def under(parent, names):
    return " ".join(f"{parent}.{name}" for name in names.split())


@dataclass
class Family:
    module: str
    """Like the two lists of other layers, it follows the block's name."""
    quantized: str
    dense: str
    block: str = "model.layers.0"
    names: tuple = USUAL_NAMES
    stacks: dict | None = None
    """The arguments of `Mixture.stacked`."""
    settings: dict = field(default_factory=dict)

    def layers(self, names):
        return under(self.block, names).split()

    def written_module(self):
        return f"{self.block}.{self.module}" + ("" if self.module.endswith("experts") else ".experts")


STACKS = {"suffixes": {"weight": ""}}
TRANSPOSED = STACKS | {"stack": make.transposed_stack}

FAMILIES = {
    "mixtral": Family("block_sparse_moe.experts", ATTENTION, "block_sparse_moe.gate", names=NUMBERED_NAMES),
    "qwen2_moe": Family(
        "mlp.experts", f"{ATTENTION} {under('mlp.shared_expert', MLP)}", "mlp.gate mlp.shared_expert_gate"
    ),
    "deepseek_v3": Family(
        "mlp.experts",
        f"{under('self_attn', 'q_a_proj kv_a_proj_with_mqa kv_b_proj')} {under('mlp.shared_experts', MLP)}",
        "mlp.gate",
    ),
    "deepseek_v4": Family(
        "ffn.experts",
        "attn.wq_a attn.wo_b",
        "ffn.gate attn.wo_a attn.indexer.wq_b",
        "layers.0",
        NUMBERED_NAMES,
        settings={"formula": make.clamped(10)},
    ),
    "nemotron_h": Family(
        "mixer.experts",
        under("mixer", "in_proj shared_experts.up_proj shared_experts.down_proj"),
        "mixer.gate",
        "backbone.layers.0",
        settings={"formula": make.relu2},
    ),
    "qwen3_5_moe": Family(
        "mlp.experts", ATTENTION, "mlp.gate", "model.language_model.layers.0", stacks=STACKS
    ),
    "gemma4_text": Family("experts", "", "router.proj", stacks=STACKS, settings={"formula": make.geglu_tanh}),
    "granitemoe": Family(
        "block_sparse_moe",
        ATTENTION,
        "block_sparse_moe.router.layer",
        stacks={"suffixes": {"weight": ".weight"}, "names": ("input_linear", "output_linear")},
    ),
    "qwen3_vl_moe": Family(
        "mlp.experts", ATTENTION, "mlp.gate", "model.language_model.layers.0", stacks=TRANSPOSED
    ),
    "llama4": Family(
        "feed_forward.experts",
        under("feed_forward.shared_expert", MLP),
        f"feed_forward.router {ATTENTION}",
        "language_model.model.layers.0",
        stacks=TRANSPOSED,
    ),
    "gpt_oss": Family(
        "mlp.experts",
        "",
        f"mlp.router {ATTENTION}",
        stacks=TRANSPOSED | {"suffixes": {"weight": "", "bias": "_bias"}, "join": make.alternating},
        settings={"formula": make.clamped(7, 1.702, 1)},
    ),
}


def write_family(folder, model_type, **sizes):
    """Returns the mixture in it."""
    family = FAMILIES[model_type]
    mixture = Mixture.of(make.dense, gated=model_type != "nemotron_h", bias=model_type == "gpt_oss", **sizes)
    mixture = replace(
        mixture.with_config(model_type=model_type, **family.settings),
        module=f"{family.block}.{family.module}",
        weights_on_input=model_type == "llama4",
    )
    tensors = mixture.stacked(**family.stacks) if family.stacks else mixture.per_expert(family.names)
    others = family.layers(f"{family.quantized} {family.dense}")
    mixture.write(
        folder, tensors | {f"{name}.weight": gaussian(128, 128, dtype=np.float16) for name in others}
    )
    return mixture
