"""Training steps of a stock Llama in PyTorch, with distcore and with the framework's own tools."""

import contextlib
import itertools
from pathlib import Path

import steps
import torch
import torch.distributed as dist
from race import Trial
from steps_torch import DEVICE, line_of
from transformers import LlamaConfig, LlamaForCausalLM

import distcore as dc

PLANS = {
    "data-parallel": dc.Plan(),
    "fsdp": dc.Plan(fsdp="data"),
    "tensor-parallel": Path(__file__).parents[2] / "docs/examples/plans/llama_tensor.toml",
}


def build(blocks):
    """Return the model and the global batch."""
    sizes = steps.LLAMA
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_hidden_layers=blocks,
        num_attention_heads=sizes.heads,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model, tokens = LlamaForCausalLM(config), torch.randint(sizes.vocabulary, (sizes.rows, sizes.length))
    return model.to(DEVICE), tokens.to(DEVICE)


def training(model, batch, overall=float, context=contextlib.nullcontext):
    """`batch` returns the model's arguments, and `overall` gives the global loss from this rank's."""
    # On a GPU, the optimizer takes DTensors and plain tensors only in groups of their own.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [each for each in model.parameters() if type(each) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, 1e-4)

    def step():
        optimizer.zero_grad()
        with context():
            loss = model(**batch()).loss
            loss.backward()
        optimizer.step()
        if loss.is_cuda:
            torch.cuda.synchronize()
        return loss.detach()

    return Trial(step, lambda: [overall(step()) for _ in range(steps.CHECKED_STEPS)])


def _distributed(rt, plan, blocks):
    model, tokens = build(blocks)
    model = rt.distribute(model, plan)
    return model, training(model, lambda: rt.shard_batch({"input_ids": tokens, "labels": tokens}))


def with_distcore(rt, layout, blocks):
    """Under fsdp, keep the gathered weights as the peer does."""
    plan = dc.Plan(fsdp="data", reshard_after_forward=False) if layout == "fsdp" else PLANS[layout]
    return _distributed(rt, plan, blocks)[1]


def with_any_release(rt, layout, blocks):
    """Check the gradients, since the first release's loss is only that of a rank's rows."""
    model, (run, _) = _distributed(rt, PLANS[layout], blocks)

    def check():
        run(), run()
        return [rt.global_norm([parameter.grad for parameter in model.parameters()])]

    return Trial(run, check)


def _on_own_rows(place, model, tokens):
    def overall(loss):
        dist.all_reduce(loss)
        return loss / place.size

    rows = tokens.chunk(place.size)[place.rank]
    return training(model, lambda: {"input_ids": rows, "labels": rows}, overall)


def data_parallel(place, layout, blocks, **options):
    model, tokens = build(blocks)
    options |= {"gradient_as_bucket_view": True, "broadcast_buffers": False}
    return _on_own_rows(place, torch.nn.parallel.DistributedDataParallel(model, **options), tokens)


def fully_sharded(place, layout, blocks, **options):
    from torch.distributed.fsdp import fully_shard

    model, tokens = build(blocks)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=line_of(place.size), **options)
    model._set_unshard_async_op(True)
    for block, following in itertools.pairwise(model.model.layers):
        block.set_modules_to_forward_prefetch([following])
    return _on_own_rows(place, model, tokens)


def tensor_parallel(place, layout, blocks):
    from torch.distributed.tensor import DTensor, Replicate, parallel

    def replicated(norm, inputs, output):
        """Have the gradients from all the layers that read a norm's output take one all-reduce."""
        return DTensor.from_local(output, mesh, [Replicate()], run_check=False)

    (model, tokens), mesh = build(blocks), line_of(place.size)
    styles = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(),
        "lm_head": parallel.ColwiseParallel(use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, styles)
    model.lm_head.weight = model.model.embed_tokens.weight
    for block in model.model.layers:
        block.input_layernorm.register_forward_hook(replicated)
        block.post_attention_layernorm.register_forward_hook(replicated)
    return training(model, lambda: {"input_ids": tokens, "labels": tokens}, context=parallel.loss_parallel)
