"""What readers call the layers of some models. tests/servers/ holds these names against the servers' code."""

from dataclasses import dataclass, field

from model_files import gaussian, write_model

ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
DECODER = f"{ATTENTION} self_attn.o_proj mlp.gate_proj mlp.up_proj mlp.down_proj"
JOINED = "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj"
VISION = f"{ATTENTION} self_attn.out_proj mlp.fc1 mlp.fc2"
BERT_REST = "attention.output.dense intermediate.dense output.dense"
BERT = f"attention.self.query attention.self.key attention.self.value {BERT_REST}"


def under(blocks, layers):
    return [f"{block}.{layer}" for block in blocks.split() for layer in layers.split()]


@dataclass
class Model:
    model_type: str
    stored: list
    quantized: list
    """Names that readers give to layers that are quantized."""
    dense: list
    options: list = field(default_factory=list)

    def write(self, folder):
        tensors = {f"{name}.weight": gaussian(128, 256) for name in self.stored}
        return write_model(folder, tensors, model_type=self.model_type)


MODELS = {
    "llama": Model(
        "llama",
        [*under("model.layers.0 model.layers.1", DECODER), "lm_head"],
        under("model.layers.0 layers.0 model.model.layers.0", f"{DECODER} {JOINED}"),
        [*under("model.layers.1 layers.1", f"{DECODER} {JOINED}"), "lm_head"],
        ["--skip", "layers.1"],
    ),
    "bert": Model(
        "roberta",
        [*under("roberta.encoder.layer.0", BERT), "roberta.pooler.dense", "classifier.dense"],
        under(
            "encoder.layer.0 model.encoder.layer.0 bert.encoder.layer.0 .layer.0",
            f"{BERT} attention.output.qkv_proj",
        ),
        ["pooler.dense", "bert.pooler.dense", "classifier.dense"],
    ),
    "gemma3": Model(
        "gemma3",
        [
            *under("language_model.model.layers.0", DECODER),
            *under("vision_tower.vision_model.encoder.layers.0", VISION),
        ],
        under(
            "model.language_model.layers.0 language_model.model.layers.0 model.layers.0",
            f"{DECODER} {JOINED}",
        ),
        under(
            "model.vision_tower.encoder.layers.0 vision_tower.vision_model.encoder.layers.0",
            f"{VISION} self_attn.qkv_proj",
        ),
    ),
    "qwen2_5_vl": Model(
        "qwen2_5_vl",
        [
            *under("model.layers.0 mtp.layers.0", DECODER),
            *under("visual.blocks.0", "attn.qkv mlp.gate_proj mlp.up_proj"),
            "visual.merger.mlp.0",
        ],
        under("model.language_model.layers.0 language_model.model.layers.0", f"{DECODER} {JOINED}"),
        [
            *under("visual.blocks.0 model.visual.blocks.0", "attn.qkv attn.qkv_proj mlp.gate_up_proj"),
            *under("mtp.layers.0 model.mtp.layers.0", JOINED),
            "model.visual.merger.mlp.0",
        ],
    ),
    "whisper": Model(
        "whisper",
        under("model.encoder.layers.0 model.decoder.layers.0", ATTENTION),
        under("model.decoder.layers.0 decoder.layers.0", f"{ATTENTION} self_attn.qkv_proj"),
        under("model.encoder.layers.0 encoder.layers.0", f"{ATTENTION} self_attn.qkv_proj"),
        ["--skip", "encoder"],
    ),
}
