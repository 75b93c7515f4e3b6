"""Fine-tune SmolLM2-135M-Instruct, as transformers loads it, on Python's own help text.

python docs/examples/finetune_smollm.py
distcore run -n 2 docs/examples/finetune_smollm.py
distcore run -n 2 docs/examples/finetune_smollm.py --plan docs/examples/plans/fsdp.toml
distcore run -n 3 docs/examples/finetune_smollm.py --plan docs/examples/plans/llama_tensor.toml
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import distcore as dc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4
CONTEXT = 48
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
    """Yield each step's global batch: paragraphs of different lengths, padded to the longest."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    paragraphs = [" ".join(text.split()) for text in topics["specialnames"].split("\n\n")]
    generator = random.Random(0)
    for _ in range(steps):
        texts = generator.sample(paragraphs, BATCH)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=CONTEXT, return_tensors="pt")
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        yield batch


def main():
    options = parse_options()
    with dc.init("torch") as rt:  # distcore
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
        model = rt.distribute(model, options.plan)  # distcore
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

        for step, batch in enumerate(batches(options.steps), 1):
            batch = rt.shard_batch(batch)  # distcore
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rt.rank == 0:
                print(f"step {step}/{options.steps}  loss {loss.item():.4f}", flush=True)
        if rt.rank == 0:
            print(f"final loss: {loss.item():.7f}", flush=True)


if __name__ == "__main__":
    main()
