"""Fine-tune SmolLM2-135M-Instruct, as transformers loads it, on Python's own help text.

python docs/examples/finetune_smollm.py
distcore run -n 2 docs/examples/finetune_smollm.py --plan docs/examples/plans/fsdp.toml
distcore run -n 3 docs/examples/finetune_smollm.py --plan docs/examples/plans/llama_tensor.toml
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import distcore as dc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4
CONTEXT = 32
LEARNING_RATE = 5e-5


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5, metavar="N", help="optimizer steps (default: 5)")
    parser.add_argument("--plan", type=Path, metavar="FILE", help="a plan (default: data parallel)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def batches(steps):
    """Yield each step's global batch of (tokens, next tokens)."""
    text = AutoTokenizer.from_pretrained(NAME)(topics["specialnames"], return_tensors="pt", verbose=False)
    windows = text.input_ids[0].unfold(0, CONTEXT + 1, CONTEXT)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        rows = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        yield rows[:, :-1], rows[:, 1:]


def main():
    options = parse_options()
    with dc.init("torch") as rt:  # distcore
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
        model = rt.distribute(model, options.plan)  # distcore
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

        for step, batch in enumerate(batches(options.steps), 1):
            tokens, targets = rt.shard_batch(batch)  # distcore
            logits = model(tokens, use_cache=False).logits
            losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            loss = rt.mean(losses)  # distcore
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rt.rank == 0:
                print(f"step {step}/{options.steps}  loss {loss.item():.4f}", flush=True)
        if rt.rank == 0:
            print(f"final loss: {loss.item():.7f}", flush=True)


if __name__ == "__main__":
    main()
