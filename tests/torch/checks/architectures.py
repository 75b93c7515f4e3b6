"""Tiny models of transformers, each with a batch whose rows have unequal numbers of tokens."""

import torch
import transformers
from one_device import randint, randn

ROWS, LENGTH, VOCABULARY = 12, 10, 96
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
VISION = SMALL | {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
BART |= {"bos_token_id": 1, "eos_token_id": 2}
BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
SPEECH = TEXT | {"conv_dim": [16, 16], "conv_kernel": [4, 4], "conv_stride": [4, 4], "mask_time_prob": 0}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "mean"}


def _real(seed):
    """The first rows are much the longest."""
    lengths = (LENGTH - torch.arange(ROWS) - seed).clamp(min=3)
    return torch.arange(LENGTH) < lengths[:, None]


def text(seed):
    ids = (3 + randint(VOCABULARY - 3, ROWS, LENGTH, seed=seed)) * _real(seed)
    return {"input_ids": ids, "attention_mask": _real(seed).long()}


def tokens(seed):
    return text(seed) | {"labels": text(seed + 1)["input_ids"].masked_fill(~_real(seed + 1), -100)}


def classes(seed):
    return {"labels": randint(2, ROWS, seed=seed)}


def sentences(seed):
    return text(seed) | classes(seed)


def spans(seed):
    return text(seed) | {"start_positions": randint(3, ROWS), "end_positions": randint(2 * LENGTH, ROWS)}


def pixels(seed):
    return {"pixel_values": randn(ROWS, 3, 16, 16, seed=seed)}


def images(seed):
    return pixels(seed) | classes(seed)


def segments(seed):
    labels = randint(2, ROWS, 16, 16, seed=seed)
    return pixels(seed) | {
        "labels": labels.masked_fill(torch.arange(16) < torch.arange(ROWS)[:, None, None], 255)
    }


def pairs(seed):
    return text(seed) | pixels(seed) | {"return_loss": True}


def sound(seed):
    heard = torch.arange(400) < 400 - 10 * torch.arange(ROWS)[:, None]
    return {"input_values": randn(ROWS, 400, seed=seed), "attention_mask": heard.long()} | transcript(seed)


def transcript(seed):
    return {"labels": tokens(seed)["labels"]}


def spectra(seed):
    return {"input_features": randn(ROWS, 8, 20, seed=seed)} | transcript(seed)


ARCHITECTURES = {
    # Decoders
    "LlamaForCausalLM": (DECODER, tokens),
    "GPT2LMHeadModel": (TEXT | {"n_inner": 48}, tokens),
    "MistralForCausalLM": (DECODER | {"sliding_window": 4}, tokens),
    "Qwen3ForCausalLM": (DECODER, tokens),
    "Gemma2ForCausalLM": (DECODER | {"sliding_window": 4}, tokens),
    "Phi3ForCausalLM": (DECODER, tokens),
    "GPTNeoXForCausalLM": (TEXT, tokens),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, tokens),
    "BloomForCausalLM": (TEXT, tokens),
    "FalconForCausalLM": (TEXT, tokens),
    "MambaForCausalLM": (TEXT | {"state_size": 4}, tokens),
    "Qwen2ForSequenceClassification": (DECODER, sentences),
    # Encoders
    "BertForMaskedLM": (TEXT, tokens),
    "RobertaForSequenceClassification": (TEXT, sentences),
    "DistilBertForQuestionAnswering": (TEXT | {"hidden_dim": 48}, spans),
    "AlbertForMaskedLM": (TEXT | {"embedding_size": 16}, tokens),
    "ElectraForTokenClassification": (TEXT | {"embedding_size": 16, "num_labels": VOCABULARY}, tokens),
    "DebertaV2ForMaskedLM": (TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, tokens),
    "ModernBertForMaskedLM": (TEXT | {"cls_token_id": 1, "sep_token_id": 2}, tokens),
    "XLNetForSequenceClassification": (
        TEXT | {"d_inner": 48, "d_head": 8, "d_model": 32, "n_head": 4},
        sentences,
    ),
    # Encoder-decoders
    "T5ForConditionalGeneration": (T5, tokens),
    "BartForConditionalGeneration": (BART, tokens),
    "MarianMTModel": (BART, tokens),
    "PegasusForConditionalGeneration": (BART, tokens),
    # Vision
    "ViTForImageClassification": (VISION, images),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 16}, images),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, images),
    "SwinForImageClassification": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
        | {"window_size": 2},
        images,
    ),
    "Dinov2ForImageClassification": (VISION, images),
    "SegformerForSemanticSegmentation": (
        STAGES
        | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 32}
        | {"sr_ratios": [2, 1], "patch_sizes": [3, 3], "strides": [2, 2], "mlp_ratios": [2, 2]},
        segments,
    ),
    # Speech
    "Wav2Vec2ForCTC": (SPEECH, sound),
    "HubertForCTC": (SPEECH, sound),
    "WhisperForConditionalGeneration": (BART | {"num_mel_bins": 8, "max_source_positions": 10}, spectra),
    # Two towers
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION, "projection_dim": 32}, pairs),
    "SiglipModel": ({"text_config": TEXT, "vision_config": VISION}, pairs),
    # Experts
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, tokens),
    "Qwen3MoeForCausalLM": (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}, tokens),
    "OlmoeForCausalLM": (EXPERTS | {"num_experts": 4, "num_key_value_heads": 4}, tokens),
    "SwitchTransformersForConditionalGeneration": (
        T5
        | {"num_decoder_layers": 2, "num_experts": 4, "expert_capacity": 3, "router_jitter_noise": 0.0}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        tokens,
    ),
}


def _without_draws(config):
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _without_draws(value)
        elif "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def build(name, **changes):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(_without_draws(kind.config_class(**ARCHITECTURES[name][0] | changes))).train()


def batches(name):
    """The first step watches the model, and the second runs its blocks on ordinary tensors."""
    return [ARCHITECTURES[name][1](seed) for seed in range(2)]
