"""A tiny random instance of any model in transformers, made by shrinking its default configuration."""

import torch

LAYERS, VOCABULARY = 4, 96
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    32: """hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width
        intermediate_size ffn_dim d_ff dff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner
        intermediate_size_mlp dense_intermediate_size mlp_dim attention_hidden_size input_embedding_size
        output_embedding_size out_hidden_size projection_dim block_ff_dim prefix_dense_intermediate_size""",
    64: "mamba_d_ssm",
    24: "index_n_heads indexer_n_heads",  # so many that no scores tie at 0, where transformers may choose any key
    6: "index_topk indexer_budget",
    3: "indexer_compress_ratio",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size head_dim v_head_dim qk_head_dim kv_channels d_kv d_head global_head_dim
        swa_head_dim swa_v_head_dim q_lora_rank kv_lora_rank o_lora_rank index_head_dim indexer_head_dim
        linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim attention_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank mamba_d_state state_size
        ssm_state_size mamba_chunk_size chunk_size""",
    7: "sliding_window attention_window_size sliding_window_size",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_encoder_layers num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_kv_heads num_global_key_value_heads swa_num_attention_heads swa_num_key_value_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts
        linear_num_key_heads linear_num_value_heads linear_num_heads
        zero_expert_num depth attn_layer_period expert_layer_period o_groups""",
    1: """n_shared_experts n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        attn_layer_offset indexer_kv_heads""",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_UNSET = (
    "n_shared_experts",
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_experts",
    "vocab_size",
    *(f"indexer_{x}" for x in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")),
)
_SPECIAL = {
    "codegen": {"n_head": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mamba2": {"num_heads": 4},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(settings):
    layers = {settings.get(name) for name in ("num_hidden_layers", "num_layers", "n_layer")}
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {LAYERS - 1: _shrunk(next(iter(value.values())))}
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif name in _SMALL and (type(value) is int or (value is None and name in _UNSET)):
            value = _SMALL[name]
        elif name == "mrope_section":
            value = [2, 3, 3]
        elif isinstance(value, list) and len(value) in layers:
            value = ([x for n, x in enumerate(value) if x not in value[:n]] * LAYERS)[:LAYERS]  # one of each kind
        elif str(name).endswith(("token_id", "token_index")) and value is not None:
            value = value if type(value) is int and value < 4 else 1
        elif name == "is_decoder":
            value = True
        small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small and settings["head_dim"] == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def config_for(kind, **changes):
    from transformers import AutoConfig

    default = AutoConfig.for_model(kind)
    return type(default).from_dict(_shrunk(default.to_dict()) | _SPECIAL.get(kind, {}) | changes)


def build(kind, attention, head="AutoModelForCausalLM", **changes):
    """The same weights at each call. None is zero, so that no layer hides behind a closed gate."""
    import transformers

    def make():
        options = {"attn_implementation": attention, "dtype": torch.float32}
        return getattr(transformers, head).from_config(config_for(kind, **changes), **options)

    with torch.device("meta"):
        count = make().num_parameters()
    if count > 3e7:
        raise MemoryError(f"{count} parameters remain")
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x)
        for name, x in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that a lost state shows
                x.fill_(-3)
    return model
