"""A tiny random model of any type in transformers, made by shrinking the type's default config."""

import math

import torch
import transformers

BLOCKS = 4
WIDTH = 128
HEADS = 4
HEAD = WIDTH // HEADS
VOCABULARY = 320
MOST_PARAMETERS = 100e6

BLOCK_COUNTS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"
NAMES_OF_SIZES = {
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    2: "depth num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k",
    4: f"""{BLOCK_COUNTS} encoder_layers num_encoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads num_kv_heads
        encoder_attention_heads decoder_attention_heads kv_n_heads num_encoder_attention_heads
        num_decoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads",
    HEAD // 2: """qk_rope_head_dim qk_nope_head_dim rotary_dim
        mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size""",
    HEAD: """head_dim d_kv d_head dim_head kv_channels v_head_dim qk_head_dim global_head_dim
        index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_head mamba_head_dim mamba_headdim""",
    WIDTH: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim
        word_embed_proj_dim out_hidden_size projection_dim lru_width attention_hidden_size
        input_embedding_size output_embedding_size text_hidden_size vision_hidden_size
        q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input moe_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    2 * WIDTH: """intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size dim_ff mlp_dim
        encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size mlp_intermediate_size mamba_d_ssm""",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
SIZES = {name: size for size, names in NAMES_OF_SIZES.items() for name in names.split()}

# What a type or a section needs besides, mostly since its defaults are empty or contradict each other.
ATTENTION = {"head_dim": HEAD, "num_key_value_heads": HEADS}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
KINDS = ["sliding_attention", "full_attention"] * 2
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}


def each(model_types, settings):
    return dict.fromkeys(model_types.split(), settings)


def sections(*sizes):
    return {"rope_parameters": {"mrope_section": list(sizes)}}


SETTINGS = {
    **each("hunyuan_v1_dense hunyuan_v1_moe ministral nemotron", ATTENTION),
    **each("glm4v glm_ocr paddleocr_vl qwen2_5_omni qwen2_5_vl cosmos3_edge qwen2_vl", sections(4, 6, 6)),
    **each("glm4v_moe hy_v4_vl", sections(2, 3, 3)),
    **each("deepseek_v2 dots1", EXPERTS),
    **each("chameleon emu3", IMAGE_TOKENS),
    **each("gemma3n gemma4_unified", {"layer_types": KINDS, "num_kv_shared_layers": 2}),
    **each("molmo2 molmo3", {"adapter_config": {"vision_feature_layer": [0, 1]}}),
    **each("blip-2 instructblip", {"image_token_index": 300}),
    "bailing_hybrid": {"num_experts": 16, "n_routed_experts": 16, "num_local_experts": 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_ocr2": EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe": sections(6, 6, 4) | {"moe_intermediate_size": [WIDTH, WIDTH]},
    "falcon_h1": {"mamba_d_head": HEAD},
    "gemma4": {"layer_types": KINDS},
    "hunyuan_vl": ATTENTION | sections(4, 4, 4, 4),
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": HEAD},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 2 * WIDTH},
    "zamba2": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": 2 * HEAD,
        "hybrid_layer_ids": [1, 3],
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
}


def varied(values):
    """BLOCKS of the settings that each block has, with every kind among them."""
    firsts = [place for place, value in enumerate(values) if values.index(value) == place]
    others = [place for place in range(len(values)) if place not in firsts]
    return [values[place] for place in sorted((firsts + others)[:BLOCKS])]


def shrunk(settings):
    blocks = next((settings[name] for name in BLOCK_COUNTS.split() if type(settings.get(name)) is int), 0)
    result = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            result[name] = shrunk(value)
        elif type(value) is int and name in SIZES:
            result[name] = min(value, SIZES[name])
        elif type(value) is int and str(name).endswith(("token_id", "_index")) and value >= VOCABULARY:
            result[name] = VOCABULARY - 1 - value % 100
        elif isinstance(value, list | tuple) and len(value) == blocks > BLOCKS:
            result[name] = varied(list(value))
    result.pop("per_layer_config", None)  # It is derived again.
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        result["head_dim"] = result["qk_rope_head_dim"]
    model_type = str(settings.get("model_type"))
    return merged(result, SETTINGS.get(model_type) or SETTINGS.get(model_type.removesuffix("_text"), {}))


def merged(settings, changes):
    return settings | {
        name: merged(settings[name], value) if type(settings.get(name)) is type(value) is dict else value
        for name, value in changes.items()
    }


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class.from_dict(merged(shrunk(config_class().to_dict()), changes))


def tiny_model(auto_class, model_type, **changes):
    """Its matrices lie on a grid that 4 bits hold exactly, so quantizing it must change nothing."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        parameters = auto_class.from_config(config).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters} parameters")
    torch.manual_seed(1)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    levels = torch.tensor([-8.0, -3, 0, 4, 7])
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter.shape[-1] >= HEAD:
            step = 2.0 ** round(-math.log2(parameter.shape[-1]) / 2 - 3)  # So that every layer matters.
            parameter.data.copy_(levels[torch.randint(len(levels), parameter.shape)] * step)
        elif name.endswith(".bias"):
            parameter.data.normal_(std=0.1)
    return model
