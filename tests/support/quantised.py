"""Quantised checkpoints that the real libraries write, each with a plain copy that the library's own dequantiser fills.

A writer takes a plain model's folder and a new one, and returns the dequantised matrices by their modules' paths.
"""

import json
import multiprocessing
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from tests.support.tiny import load_model, make_tokenizer

WEIGHTS = "model.safetensors"


class Quantised(NamedTuple):
    folder: Path
    dequantised: Path


def make_quantised(folder, model, writer, **options):
    made = Quantised(folder / "quantised", folder / "dequantised")
    # AutoRound collects garbage after every layer, which would take most of the time.
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), mock.patch("gc.collect"):
        matrices = writer(model, made.folder, **options)
    make_tokenizer(made.folder)
    # A library may also narrow the biases and the other plain tensors.
    plain, saved = load_file(model / WEIGHTS), load_file(made.folder / WEIGHTS)
    for name, original in plain.items():
        values = matrices[path] if (path := name.removesuffix(".weight")) in matrices else saved[name]
        plain[name] = (values.T if path in matrices and ".c_" in name else values).float().contiguous().clone()
        assert plain[name].shape == original.shape
    save_file(plain, shutil.copytree(model, made.dequantised) / WEIGHTS)
    return made


def edit_quantization_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


def bitsandbytes(model, folder, **options):
    import bitsandbytes as bnb

    config = BitsAndBytesConfig(**options)
    loaded = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu")
    loaded.save_pretrained(folder)
    matrices = {}
    for path, module in loaded.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            matrices[path] = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            matrices[path] = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    return matrices


def auto_round(model, folder, *, format, **options):
    """GPTQ or AWQ, rounded to the nearest level. Each matrix comes from the layer that AutoRound would run it in."""
    assert multiprocessing.parent_process(), "AutoRound patches transformers, so it must run in `other_process`"
    from auto_round import AutoRound

    rounder = AutoRound(str(model), iters=0, disable_opt_rtn=True, disable_model_free=True, device_map="cpu", **options)
    _, written = rounder.quantize_and_save(str(folder.with_name("written")), format=format)
    shutil.move(written[0] if isinstance(written, list) else written, folder)
    return dequantise_awq(folder) if format == "auto_awq" else dequantise_gptq(folder)


def _packed_modules(folder):
    tensors = load_file(folder / WEIGHTS)
    for path in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        yield (
            path,
            {key: tensors[f"{path}.{key}"] for key in ("qweight", "qzeros", "scales")},
            tensors.get(f"{path}.g_idx"),
        )


def dequantise_gptq(folder):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    matrices = {}
    for path, state, g_idx in _packed_modules(folder):
        inputs, (words, outputs) = len(g_idx), state["qweight"].shape
        # With g_idx, that layer cannot have more outputs than inputs, so it is given 32 at a time.
        layer = QuantLinear(32 * words // inputs, int(g_idx.bincount()[0]), inputs, 32, bias=False, g_idx=True).float()
        parts = []
        for part in zip(*(each.chunk(outputs // 32, dim=1) for each in state.values()), strict=True):
            layer.load_state_dict(dict(zip(state, part, strict=True), g_idx=g_idx))
            parts.append(layer(torch.eye(inputs)).T)
        matrices[path] = torch.cat(parts)
    return matrices


def dequantise_awq(folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    return {
        path: dequantize_gemm(
            state["qweight"], state["qzeros"], state["scales"].float(), 4, len(state["qweight"]) // len(state["scales"])
        ).T
        for path, state, _ in _packed_modules(folder)
    }


def compressed_tensors(model, folder, *, groups, ignore=("lm_head",), format=None):
    """LLM Compressor's recipe without calibration: each scale comes from the range of the values that share it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    loaded = load_model(model)
    config_groups = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=config_groups, ignore=list(ignore))
    apply_quantization_config(loaded, config, show_progress=False)
    quantised = {path: each for path, each in loaded.named_modules() if hasattr(each, "quantization_scheme")}
    for module in quantised.values():
        shape = module.weight_scale.shape
        tall, wide = shape if len(shape) == 2 else (1, 1)
        tiles = module.weight.unflatten(1, (wide, -1)).unflatten(0, (tall, -1))
        scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), module.quantization_scheme.weights)
        module.weight_scale.copy_(scales.reshape(shape))
        module.weight_zero_point.copy_(zeros.reshape(shape))
    compressor = ModelCompressor.from_pretrained_model(loaded, quantization_format=format)
    compressor.compress_model(loaded)
    loaded.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(loaded)
    return {path: module.weight.data for path, module in quantised.items()}


def fp8(model, folder, **options):
    """Transformers loads FP8 only on a GPU, so its quantiser is called for each matrix. Its loader dequantises them."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = FineGrainedFP8Config(**options)
    quantise = Fp8Quantize(AutoHfQuantizer.from_config(config)).convert
    shutil.copytree(model, folder)
    paths = [path for path, _ in load_model(model).named_modules() if path.endswith("_proj")]
    names = [f"{path}.weight" for path in paths if should_convert_module(path, config.modules_to_not_convert)]
    edit_tensors(folder, lambda tensors: tensors.update(quantise({name: tensors[name] for name in names})))
    edit_quantization_config(folder, **config.to_dict())
    dequantising = FineGrainedFP8Config(**options, dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=dequantising)
    return {path: loaded.get_submodule(path).weight.data for path in paths}
