from types import SimpleNamespace

import pytest

from distcore.parameters import Use, head_size_of, projection_role, use_by_name


@pytest.mark.parametrize(
    ("path", "ndim", "plain", "torch"),
    [
        ("conv.kernel", 4, (2, 3), (2, 3)),
        ("dense.w", 2, (0, 1), (0, 1)),
        ("dense.b", 1, (None, 0), (None, 0)),
        ("dense.weight", 2, (0, 1), (1, 0)),
        ("patch_embed.weight", 4, (2, 3), (1, 0)),
        ("model.embed_tokens.weight", 2, (0, 1), (0, 1)),
        ("embeddings.dense.weight", 2, (0, 1), (1, 0)),
        ("embed_out.weight", 2, (0, 1), (1, 0)),
        ("wte.weight", 2, (0, 1), (0, 1)),
        ("tokens.embedding", 2, (0, 1), (0, 1)),
        ("h.0.mlp.c_fc.weight", 2, (0, 1), (0, 1)),
        ("attn.in_proj_weight", 2, (0, 1), (1, 0)),
        ("norm.weight", 1, (None, None), (None, None)),
        ("table", 2, (None, None), (None, None)),
        ("bias", 0, (None, None), (None, None)),
    ],
)
def test_use_by_name(path, ndim, plain, torch):
    layer, _, name = path.rpartition(".")
    assert use_by_name(layer, name, (4,) * ndim) == Use(layer, name, *plain)
    assert use_by_name(layer, name, (4,) * ndim, weight_is_out_first=True) == Use(layer, name, *torch)


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ({"head_dim": 128, "hidden_size": 1024, "num_attention_heads": 16}, 128),
        ({"head_dim": None, "hidden_size": 576, "num_attention_heads": 9}, 64),
        ({"n_embd": 768, "n_head": 12}, 64),
        ({"d_kv": 32}, 32),
        ({"hidden_size": 10, "num_heads": 3}, None),
        ({"hidden_size": 768, "num_heads": [3, 6]}, None),
        ({"hidden_size": 768}, None),
    ],
)
def test_head_size(attributes, size):
    assert head_size_of(attributes) == head_size_of(SimpleNamespace(**attributes)) == size


@pytest.mark.parametrize(
    ("names", "role"),
    [
        ("q_proj a.b.query k v qkv c_attn Wqkv query_key_value _key_dense to_q wk", "out"),
        ("o_proj out out_proj c_proj output.dense attention_output wo proj", "in"),
        ("q_norm rotary_emb up_proj dropout", None),
    ],
)
def test_projection_role(names, role):
    assert {projection_role(name) for name in names.split()} == {role}
