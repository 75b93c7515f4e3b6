"""Models of transformers with their own losses, against one device."""

import architectures
import torch
from one_device import gathers, same_training

import distcore as dc

NAMES = list(architectures.ARCHITECTURES)


def own_loss(model, batch):
    return model(**batch).loss


def match(case, names):
    for name in names:
        for plan in (None, dc.Plan(fsdp="data")):
            with gathers() as gathered:
                same_training(
                    case, architectures.build(name), own_loss, architectures.batches(name), plan, name
                )
            # Only the embeddings and scores of two towers, and routing masks
            case.expect(all(size <= 12 * 32 for _, size in gathered), f"{name} gathered {gathered}")


def check_a_third_of_the_architectures(case):
    match(case, NAMES[::3])


def check_llamas_blocks_get_ordinary_tensors(case):
    model, seen = architectures.build("LlamaForCausalLM"), []
    block = type(model.model.layers[0])

    class Noting(block):
        def forward(self, hidden_states, **kwargs):
            seen.append(type(hidden_states))
            return super().forward(hidden_states, **kwargs)

    model.model.layers[1].__class__ = Noting
    same_training(case, model, own_loss, architectures.batches("LlamaForCausalLM"))
    case.expect(seen[-1] is torch.Tensor, str(seen))


def check_llamas_body_gets_ordinary_tensors_unless_it_is_given_positions(case):
    model, seen = architectures.build("LlamaForCausalLM"), []

    class Noting(type(model.model)):
        def forward(self, input_ids, **kwargs):
            seen.append(type(input_ids))
            return super().forward(input_ids, **kwargs)

    model.model.__class__ = Noting
    tokens = [batch["input_ids"] for batch in architectures.batches("LlamaForCausalLM")]
    batches = [{"input_ids": each, "labels": each} for each in tokens]
    for is_packed in (False, True):
        for step, batch in enumerate(batches if is_packed else ()):
            batch["position_ids"] = torch.ones_like(batch["labels"]).cumsum(1)
            batch["position_ids"][0, 3:] -= 3 * (step > 0)
        same_training(case, model, lambda model, batch: model(**batch, use_cache=False).loss, batches)
        case.expect((seen[-1] is torch.Tensor) != is_packed, str(seen))


def check_generating_with_a_cache(case):
    for name in ("LlamaForCausalLM", "T5ForConditionalGeneration"):
        alone, model = architectures.build(name).eval(), case.rt.distribute(architectures.build(name).eval())
        for seed, beams in ((0, 1), (1, 1), (0, 2)):
            prompts = {key: value.flip(1) for key, value in architectures.text(seed).items()}
            options = {"max_new_tokens": 4, "num_beams": beams, "do_sample": False}
            got = model.generate(**case.rt.shard_batch(prompts), **options)
            case.equal(got, alone.generate(**prompts, **options), f"{name}, {beams} beams")
