"""A training step of a stock Llama, written with only what the first release has."""

from pathlib import Path

import torch
from race import Trial
from transformers import LlamaConfig, LlamaForCausalLM

import distcore as dc

CONFIG = LlamaConfig(
    vocab_size=4096,
    hidden_size=256,
    intermediate_size=688,
    num_hidden_layers=12,
    num_attention_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
)
ROWS, TOKENS = 8, 128
PLANS = {
    "data": dc.Plan(),
    "fsdp": dc.Plan(fsdp="data"),
    "tensor": Path(__file__).parents[2] / "docs/examples/plans/llama_tensor.toml",
}


def step(rt, layout):
    torch.manual_seed(0)
    model = rt.distribute(LlamaForCausalLM(CONFIG), PLANS[layout])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    tokens = torch.randint(CONFIG.vocab_size, (ROWS, TOKENS))

    def run():
        optimizer.zero_grad()
        model(**rt.shard_batch({"input_ids": tokens, "labels": tokens})).loss.backward()
        optimizer.step()

    def check():
        run(), run()
        return [rt.global_norm([parameter.grad for parameter in model.parameters()])]

    return Trial(run, check)
