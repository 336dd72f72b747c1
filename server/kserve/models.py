"""The models that TensorRT-LLM's clients call, and their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lora_cache.errors import NotFoundError
from server.kserve import kserve_pb2 as pb
from server.kserve.tensors import DATATYPES

VERSION = "1"
_PLATFORM = "lora-cache"


class Spec(NamedTuple):
    datatype: str
    dims: tuple[int, ...] = (1,)  # These follow the batch dimension, and -1 means any length.
    required: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]

    def metadata(self) -> pb.ModelMetadata:
        inputs, outputs = (
            [pb.Tensor(name=name, datatype=spec.datatype, shape=[-1, *spec.dims]) for name, spec in specs.items()]
            for specs in (self.inputs, self.outputs)
        )
        return pb.ModelMetadata(name=self.name, versions=[VERSION], platform=_PLATFORM, inputs=inputs, outputs=outputs)

    def config(self) -> pb.ModelConfigResponse:
        config = pb.ModelConfig(name=self.name, platform=_PLATFORM, max_batch_size=1)
        config.model_transaction_policy.decoupled = True
        for name, (datatype, dims, required) in self.inputs.items():
            config.input.add(name=name, data_type=DATATYPES[datatype].number, dims=dims, optional=not required)
        for name, (datatype, dims, _) in self.outputs.items():
            config.output.add(name=name, data_type=DATATYPES[datatype].number, dims=dims)
        return pb.ModelConfigResponse(config=config)


def _scalars(datatype: str, names: str) -> dict[str, Spec]:
    return dict.fromkeys(names.split(), Spec(datatype))


_INPUTS = {
    **_scalars("FP32", "temperature repetition_penalty presence_penalty frequency_penalty"),
    **_scalars("INT32", "end_id pad_id beam_width num_return_sequences min_tokens min_length"),
    **_scalars("UINT64", "seed random_seed lora_task_id"),
    **_scalars(
        "BOOL", "stop exclude_input_in_output return_log_probs return_num_input_tokens return_num_output_tokens"
    ),
    "adapter_digest": Spec("BYTES"),  # This one is not TensorRT-LLM's.
    "lora_weights": Spec("FP16", (-1, -1)),
    "lora_config": Spec("INT32", (-1, -1)),
}
_OUTPUTS = {
    "cum_log_probs": Spec("FP32", (-1,)),
    "output_log_probs": Spec("FP32", (-1, -1)),
    **_scalars("INT32", "num_input_tokens num_output_tokens batch_index sequence_index"),
}
_TEXT_INPUTS = {
    "text_input": Spec("BYTES", required=True),
    "max_tokens": Spec("INT32", required=True),
    "stream": Spec("BOOL"),
    "top_k": Spec("INT32"),
    "top_p": Spec("FP32"),
    "stop_words": Spec("BYTES", (-1,)),
    **_INPUTS,
}
_TOKEN_INPUTS = {
    "input_ids": Spec("INT32", (-1,), required=True),
    "input_lengths": Spec("INT32"),
    "request_output_len": Spec("INT32", required=True),
    "streaming": Spec("BOOL"),
    "runtime_top_k": Spec("INT32"),
    "runtime_top_p": Spec("FP32"),
    "stop_words_list": Spec("INT32", (2, -1)),
    **_INPUTS,
}
_TEXT_OUTPUTS = {"text_output": Spec("BYTES", (-1,)), **_OUTPUTS}
_TOKEN_OUTPUTS = {"output_ids": Spec("INT32", (-1, -1)), "sequence_length": Spec("INT32", (-1,)), **_OUTPUTS}

MODELS = {
    model.name: model
    for model in (
        Model("ensemble", _TEXT_INPUTS, _TEXT_OUTPUTS),
        Model("tensorrt_llm_bls", _TEXT_INPUTS, _TEXT_OUTPUTS),
        Model("tensorrt_llm", _TOKEN_INPUTS, _TOKEN_OUTPUTS),
    )
}

# These inputs belong to features that are not served. Clients send them anyway, with these values that turn them off.
NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = {
    name: values
    for names, values in {
        "beam_width num_return_sequences runtime_top_p_decay": (1,),
        "length_penalty len_penalty early_stopping": (0, 1),
        "beam_search_diversity_rate embedding_bias embedding_bias_weights num_draft_tokens use_draft_logits": (0,),
        "prompt_vocab_size prompt_table_extra_id prompt_table_extra_ids": (0,),
        "return_context_logits return_generation_logits return_perf_metrics return_kv_cache_reuse_stats": (0,),
        "bad_words embedding_bias_words decoder_text_input guided_decoding_guide guided_decoding_guide_type": (b"",),
        "bad_words_list": (0, -1),
        "runtime_top_p_reset_ids": (-1,),
    }.items()
    for name in names.split()
}
# Clients may ask for these outputs even though the inputs that would fill them are off.
UNFILLED_OUTPUTS = frozenset({"context_logits", "generation_logits"})


def find_model(name: str, version: str) -> Model:
    if name not in MODELS:
        raise NotFoundError(f"there is no model {name!r:.200}: the models are {', '.join(MODELS)}")
    if version not in ("", VERSION):
        raise NotFoundError(f"the model {name!r} has only version {VERSION}, not {version!r:.40}")
    return MODELS[name]
