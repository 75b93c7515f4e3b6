"""Folders of `save_pretrained`, against `from_pretrained`."""

import json

import architectures
import safetensors.torch
import torch
import transformers

import distcore as dc
from distcore.checkpoint import export_model, load
from distcore.testing.checks.checkpoints import shared_folder

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

USUAL = ["MixtralForCausalLM", "MarianMTModel"]


def plans(model):
    """Data parallel, fsdp, and tensor parallel with every kind of cut, through fused experts too."""
    dense = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D)
        and any(
            word in name for word in ("mlp", "fc", "intermediate", "Dense", "ff", "proj", "head", "class")
        )
        and not any(word in name for word in ("attn", "attention", "Attention", "lm_head", "predictions"))
    ]
    rules = {name: {("out", "in")[index % 2]: "model"} for index, name in enumerate(dense)}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and "experts" in name:
            rules[name] = [None, "model", None] if "gate_up" in name else [None, None, "model"]
    return [None, dc.Plan(fsdp="data"), dc.Plan({"model": -1}, rules)]


def scrambled(model, seed):
    """No two tensors are alike, as norms and biases are in a new model."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(generator=generator)
    return model


def on_first(case, function, *arguments, **options):
    if case.rt.rank == 0:
        function(*arguments, **options)
    case.rt.barrier()


def loaded(case, folder, blank, plan=None, **options):
    model = case.rt.distribute(scrambled(blank, 2), plan)
    load(case.rt, folder, model, **options)
    return model


def round_trip(case, names):
    for name in names:
        original = scrambled(architectures.build(name), 1)
        with shared_folder(case) as path:
            on_first(case, original.save_pretrained, path / "in", max_shard_size="40KB")
            expected = type(original).from_pretrained(path / "in").state_dict()
            for plan in plans(original):
                model = loaded(case, path / "in", architectures.build(name), plan)
                case.equal(dict(model.state_dict()), dict(expected), f"{name} under {plan}")
            export_model(case.rt, path / "out", model)
            back, report = type(original).from_pretrained(path / "out", output_loading_info=True)
            case.expect(not any(report.values()), f"{name}: {report}")
            case.equal(dict(back.state_dict()), dict(expected), f"{name}, exported")
            files = [
                {key: x for file in (path / each).glob("*.safetensors") for key, x in read(file).items()}
                for each in ("out", "in")
            ]
            case.equal(*(dict(sorted(each.items())) for each in files), f"the files of {name}")


read = safetensors.torch.load_file


def check_some_architectures_load_and_export(case):
    round_trip(case, USUAL)


def check_a_base_model_and_one_with_a_head_load_each_other(case):
    original = scrambled(architectures.build("MixtralForCausalLM"), 1)
    expected, fsdp = dict(original.model.state_dict()), dc.Plan(fsdp="data")
    with shared_folder(case) as path:
        on_first(case, original.save_pretrained, path / "head")
        on_first(case, original.model.save_pretrained, path / "base")
        with case.raises(dc.CheckpointError, r"1 missing.*'lm_head.weight'$"):
            loaded(case, path / "base", type(original)(original.config))
        with case.raises(dc.CheckpointError, r"1 extra.*'lm_head.weight'$"):
            loaded(case, path / "head", type(original.model)(original.config))
        whole = loaded(case, path / "base", type(original)(original.config), fsdp, allow_missing="lm_head")
        base = loaded(case, path / "head", type(original.model)(original.config), fsdp, allow_extra="lm_head")
        wrapper = torch.nn.ModuleDict({"body": type(original)(original.config)})
        state = {"net": case.rt.distribute(wrapper, fsdp)}
        load(case.rt, path / "head", state, rename={"": "net.body"})
    for model in whole.model, base, wrapper.body.model:
        case.equal(dict(model.state_dict()), expected)


def check_files_of_older_versions(case):
    def old_bert(state):
        spelt = {
            key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): x
            for key, x in state.items()
        }
        return spelt | {"bert.embeddings.position_ids": torch.arange(512)[None]}

    olden = {
        "BertForMaskedLM": old_bert,
        "LlamaForCausalLM": lambda x: x | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        "GPT2LMHeadModel": lambda x: (
            {k.removeprefix("transformer."): v for k, v in x.items() if "lm_" not in k}
            | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
        ),
    }
    for name, change in olden.items():
        original = scrambled(architectures.build(name), 1)
        with shared_folder(case) as path:
            on_first(case, original.config.save_pretrained, path)
            on_first(case, torch.save, change(dict(original.state_dict())), path / "pytorch_model.bin")
            model = loaded(case, path, architectures.build(name), dc.Plan(fsdp="data"))
            case.equal(
                dict(model.state_dict()), dict(type(original).from_pretrained(path).state_dict()), name
            )


def check_a_folder_that_does_not_fit_is_refused(case):
    original = architectures.build("MixtralForCausalLM")
    with shared_folder(case) as path:
        on_first(case, original.save_pretrained, path)
        tensors, config = read(path / "model.safetensors"), json.loads((path / "config.json").read_text())
        case.rt.barrier()
        lacking = {key: x for key, x in tensors.items() if "0.block_sparse_moe.experts.1.w1" not in key}
        on_first(case, safetensors.torch.save_file, lacking, path / "lacking.safetensors")
        with case.raises(dc.CheckpointError, "does not fit MixtralForCausalLM"):
            load(case.rt, path / "lacking.safetensors", original, allow_missing=True)
        config["quantization_config"] = {"quant_method": "fp8"}
        on_first(case, (path / "config.json").write_text, json.dumps(config))
        with case.raises(dc.CheckpointError, "is quantized and the model is not"):
            load(case.rt, path, original, allow_extra=True)
