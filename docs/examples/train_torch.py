"""Train a small byte-level transformer with PyTorch, on any number of processes.

distcore run -n 2 docs/examples/train_torch.py
"""

import byte_lm
import torch
from byte_lm import BLOCKS, CONTEXT, HEADS, NORM_EPSILON, VOCABULARY, WIDTH
from torch import nn
from torch.nn import functional

import distcore as dc


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = WIDTH // HEADS
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        query, key, value = (
            layer(x).reshape(rows, length, -1, self.head_dim).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(rows, length, -1))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm = nn.LayerNorm(WIDTH, NORM_EPSILON)
        self.attn = Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH, NORM_EPSILON)
        self.mlp = MLP()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH, NORM_EPSILON)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


@torch.no_grad()
def initialize(model):
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding):
            layer.weight.copy_(torch.from_numpy(byte_lm.initial_matrix(name, *layer.weight.shape)))
        elif isinstance(layer, nn.Linear):
            matrix = byte_lm.initial_matrix(name, layer.in_features, layer.out_features)
            layer.weight.copy_(torch.from_numpy(matrix.T))
            if layer.bias is not None:
                layer.bias.zero_()


def main():
    options = byte_lm.parse_options(__doc__)
    with dc.init("torch") as rt:  # distcore
        model = LanguageModel()
        initialize(model)
        optimizer = torch.optim.Adam(model.parameters(), byte_lm.LEARNING_RATE, eps=byte_lm.ADAM_EPSILON)
        model, optimizer = rt.distribute(  # distcore
            model, options.plan, optimizer=optimizer, **options.reduction
        )

        state = {"model": model, "optimizer": optimizer, "loss": None}
        for step, batch in byte_lm.steps(rt, options, state):  # distcore
            tokens, targets = rt.shard_batch(batch)  # distcore
            logits = model(tokens)
            losses = functional.cross_entropy(
                logits.flatten(0, 1), targets.flatten().long(), reduction="none"
            )
            loss = rt.mean(losses)  # distcore
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            state["loss"] = loss.item()
            if rt.rank == 0:
                byte_lm.report(options, step, state["loss"])


if __name__ == "__main__":
    main()
