"""Unmodified models under plans, step by step against one device."""

from unittest import mock

import torch
import transformers
from planned import (
    DEVICE,
    FSDP,
    IN,
    OUT,
    WIDE_RULES,
    adam,
    hybrid,
    matches,
    normal,
    seeded,
    squares,
    tensor,
    wide,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import distcore as dc
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.parallel.fsdp import exchange

VOCABULARY = 67
TOKENS = list(torch.randint(VOCABULARY, (3, 4, 7), generator=torch.Generator().manual_seed(0)))
LLAMA = {
    "*.[qkv]_proj": OUT,
    "*.o_proj": IN,
    "*.gate_proj": OUT,
    "*.up_proj": OUT,
    "*.down_proj": IN,
    "*.embed_tokens": IN,
}
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 70, "num_hidden_layers": 2}


def llama(attention="sdpa"):
    config = transformers.LlamaConfig(
        **SIZES, num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def token_losses(model, tokens):
    logits = model(tokens[:, :-1]).logits
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


def check_llama(case):
    def recomputing():
        model = llama("eager")
        model.gradient_checkpointing_enable()
        return model

    matches(case, tensor(LLAMA), llama, TOKENS, token_losses)
    matches(case, hybrid(LLAMA), recomputing, TOKENS, token_losses)


def check_nothing_is_gathered_between_an_out_and_an_in_layer(case):
    for attention in ("sdpa", "eager"):
        model = case.rt.distribute(llama(attention), tensor(LLAMA))
        with mock.patch.object(ShardedDim, "joined", autospec=True, side_effect=ShardedDim.joined) as gather:
            logits = model(TOKENS[0].to(DEVICE)).logits
            logits.sum().backward()
        case.expect(type(logits) is torch.Tensor and logits.shape[-1] == VOCABULARY)
        sizes = [call.args[0].size for call in gather.call_args_list]
        case.expect(sizes == [VOCABULARY], f"{attention} gathered {sizes}")


def check_bert(case):
    def bert():
        still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**SIZES, **still, num_attention_heads=4, max_position_embeddings=33)
        return transformers.BertForMaskedLM(config)

    rules = {"*.self.*": OUT, "*.intermediate.dense": OUT, "*.output.dense": IN, "*.word_embeddings": IN}
    matches(case, FSDP, bert, TOKENS, token_losses)
    plan = dc.Plan({"model": 2, "replica": 1, "data": 2}, rules, fsdp="data", batch=["replica", "data"])
    matches(case, plan, bert, TOKENS, token_losses)


def check_gpt2(case):
    def gpt2():
        still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY, n_positions=8, n_embd=32, n_layer=2, n_head=4, **still
        )
        return transformers.GPT2LMHeadModel(config)

    rules = {"*.c_attn": OUT, "*.c_fc": OUT, "*.c_proj": IN, "*.wte": IN, "*.wpe": OUT}
    matches(case, dc.Plan({"data": 2, "model": 2}, rules), gpt2, TOKENS, token_losses)
    plan = dc.Plan({"data": 2, "fsdp": 2, "model": 1}, rules, fsdp="fsdp")
    matches(case, plan, gpt2, TOKENS, token_losses)


def check_a_convolutional_network_with_batch_norm(case):
    def network():
        return nn.Sequential(
            *(nn.Conv2d(3, 14, 3, bias=False), nn.BatchNorm2d(14), nn.ReLU(inplace=True)),
            *(nn.Conv2d(14, 10, 3, bias=False), nn.SyncBatchNorm(10, momentum=None), nn.Tanh()),
            *(nn.Flatten(), nn.Linear(40, 5)),
        )

    def losses(model, batch):
        if "forward" not in vars(model[4]):  # The reference, whose SyncBatchNorm must not communicate.
            with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
                return squares(model, batch)
        return squares(model, batch)

    rules = {"0": OUT, "3": IN, "7": OUT}
    for plan in (dc.Plan(), FSDP, hybrid(rules)):
        matches(case, plan, network, normal(4, 3, 6, 6), losses)


def check_the_attention_layers_of_pytorch(case):
    def encoder():
        layer = nn.TransformerEncoderLayer(32, 4, 35, dropout=0.0, batch_first=True)
        return nn.TransformerEncoder(layer, 2)

    def losses(model, batch):
        # Against a constant, a normalised output would have a gradient of nothing but rounding.
        return (model(batch) - batch.flip(-1)).square()

    dense = {"*.linear1": OUT, "*.linear2": IN}
    matches(case, hybrid({"*.self_attn": OUT} | dense), encoder, normal(4, 3, 32), losses)
    plan = tensor({"*.in_proj": OUT, "*.out_proj": IN} | dense)
    model, rows = case.rt.distribute(seeded(encoder)().eval(), plan), normal(4, 3, 32)[0]
    with torch.inference_mode():
        case.close(model(rows.to(DEVICE)), seeded(encoder)().eval()(rows), atol=1e-5)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Awkward(nn.Module):
    """Does with split weights and activations what no rule foresees."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 33, padding_idx=40)
        self.blocks = nn.ModuleList(nn.Linear(33, 33) for _ in range(2))
        self.up, self.both = nn.Linear(33, 8), nn.Linear(8, 33)
        self.recurrent = nn.GRU(33, 33, batch_first=True)
        self.mixer = nn.Parameter(torch.randn(33, 33) / 6)
        self.scale = nn.Parameter(torch.tensor(0.1))

    def forward(self, tokens):
        x = self.blocks[0](self.embed(tokens))
        x += self.blocks[1](x.tanh()) @ self.blocks[0].weight
        hidden = self.up(x)
        view = hidden.transpose(0, 1)
        hidden[:, 0] *= 2
        view.mul_(0.5)
        hidden = Cube.apply(hidden) + view.transpose(0, 1).softmax(-1) + self.up(x).unsqueeze_(0)[0]
        x = self.recurrent(checkpoint(self.both, hidden, use_reentrant=True))[0] @ self.mixer
        return self.scale * x @ self.embed.weight.T


def check_any_rules_on_any_code(case):
    rules = {"embed": IN, "up": OUT, "blocks.1": OUT, "recurrent.weight_hh_l0": ["model", "-"]}
    matches(case, hybrid(rules | {"both": IN, "mixer": ["data", "model"]}), Awkward, TOKENS)
    rules |= {"both": {"in": "model", "out": "other"}, "mixer": ["other", "model"]}
    matches(case, dc.Plan({"other": 2, "model": 2}, rules), Awkward, TOKENS)


def check_large_blocks_travel_unpacked(case):
    rt, rows = case.rt, normal(4, 32)
    with mock.patch.object(exchange, "UNPACKED_BYTES", 0):
        matches(case, FSDP, wide, rows[:2])
        matches(case, hybrid({"embed": IN, "up": OUT, "both": IN}), Awkward, TOKENS[:2])
        model = rt.distribute(seeded(wide)(), FSDP)
        experts = rt.distribute(nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), FSDP)
    alone, hooked = seeded(wide)(), []
    model[0].weight.register_post_accumulate_grad_hook(hooked.append)
    unused = "_gather_packed" if DEVICE == "cpu" else "_gather_unpacked"  # A GPU's blocks are always packed.
    with mock.patch.object(exchange.Exchange, unused, None):
        for batch in rows:
            rt.mean(model(rt.shard_batch(batch))).backward()
            alone(batch).mean().backward()
        with torch.inference_mode():
            case.close(model(rows[0].to(DEVICE)), alone(rows[0]), atol=1e-6)
    case.close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], atol=1e-6)
    case.expect(len(hooked) == len(rows))
    with case.raises(dc.CommunicationError, "the same blocks in the same order"):
        experts[rt.rank % 2](torch.ones(32, device=DEVICE))


def check_optimizers(case):
    optimizers = [
        lambda model: torch.optim.AdamW(model.parameters(), foreach=True),
        lambda model: torch.optim.Adam(model.parameters(), fused=True),
    ]
    for optimizer in optimizers:
        matches(case, hybrid(WIDE_RULES), wide, normal(4, 32), optimizer=optimizer)
    matches(case, tensor(WIDE_RULES), wide, normal(4, 32), optimizer=optimizers[1])


def check_compare_names_the_parameter_that_differs(case):
    def losses(model, batch):
        return squares(model, batch) + model[4](batch.new_full((1, 34), len(case.rt.local(batch)))).sum()

    outcome = case.rt.compare(FSDP, seeded(wide), adam, losses, normal(4, 32))
    case.expect(
        (outcome.steps, outcome.differs, outcome.parameter) == (1, "gradient", "4.weight"), str(outcome)
    )
