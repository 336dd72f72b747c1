"""Every kind of adapter on quantised weights, on one device and on two."""

import pytest

from lora_cache import Sampling
from tests.adapters.test_saved_modules import ENDS, LARGER, Case, _answer
from tests.end_to_end.test_classify import close_to, peft_logits
from tests.engine.test_activation import INVOCATION, INVOKED, generate_as_peft
from tests.models.formats.test_rounding import rounded_copy
from tests.support.parity import PROMPT, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.tiny import load_model, make_adapter, make_model

KINDS = {
    "dora with biases": {"use_dora": True, "bias": "lora_only"},
    "saved modules": {"modules_to_save": [*ENDS, "norm"], "vocab_size": LARGER},
    "tokens": {"trainable_token_indices": [258, 11, 3]},
}


class QuantisedCase(Case):
    """Adapters that PEFT made for the plain weights, and its answers on the dequantised ones."""

    def __init__(self, folder, plain, served, dequantised):
        self.model, self.dequantised = served, dequantised
        self.finetunes = {kind: make_finetune(folder / kind, plain, **KINDS[kind]) for kind in KINDS}
        self.finetunes = {kind: each._replace(model=dequantised) for kind, each in self.finetunes.items()}
        self.expected = {kind: _answer(each.oracle()) for kind, each in self.finetunes.items()}
        self.expected[None] = _answer(load_model(dequantised))
        self.classifier = make_finetune(folder / "classifier", plain, labels=3)._replace(model=dequantised)
        self.activated = make_adapter(folder / "activated", plain, alora_invocation_tokens=INVOCATION)

    def check(self, engine):
        self.assert_equal_to_peft(engine, self.upload(engine))
        classifier, activated = (engine.upload_adapter(each) for each in (self.classifier.folder, self.activated))
        logits = engine.classify(PROMPT, lora_task_id=classifier.lora_task_id).logits
        assert logits == close_to(peft_logits(self.classifier, PROMPT))
        generate_as_peft(engine, self.dequantised, self.activated, activated.lora_task_id, INVOKED, tokens=2)


@pytest.mark.parametrize(
    ("case", "kernels", "devices"),
    [
        ("gptq-desc-act", "reference", 1),
        pytest.param("gptq-desc-act", "cpu", 2, marks=pytest.mark.slow),
        pytest.param("packed-mixed", "reference", 2, marks=pytest.mark.slow),
    ],
)
def test_on_a_published_checkpoint(tmp_path, checkpoint_of, case, kernels, devices):
    plain, (folder, dequantised) = checkpoint_of(case)
    with small_engine(folder, kernels, tensor_parallel=devices) as engine:
        QuantisedCase(tmp_path, plain, folder, dequantised).check(engine)


@pytest.mark.parametrize(("kernels", "devices"), [("reference", 1), pytest.param("cpu", 2, marks=pytest.mark.slow)])
def test_with_quantize(tmp_path, kernels, devices):
    """Half of the MLP's 96 inputs do not make whole groups, so two devices hold its rounded values as floats."""
    model = make_model(tmp_path / "model", attention_bias=True, tie_word_embeddings=True)
    case = QuantisedCase(tmp_path, model, model, rounded_copy(model, "int4", tmp_path / "rounded"))
    with small_engine(model, kernels, quantize="int4", activations="exact", tensor_parallel=devices) as engine:
        case.check(engine)


@pytest.mark.slow
def test_int8_activations_change_little_and_alike_on_two_devices(tmp_path):
    model = make_model(tmp_path / "model", intermediate_size=128)
    adapter = make_adapter(tmp_path / "dora", model, use_dora=True)

    def logprobs(**settings):
        with small_engine(model, "cpu", quantize="int4", **settings) as engine:
            task_id = engine.upload_adapter(adapter).lora_task_id
            sampling = Sampling(max_tokens=1, logprobs=True, top_logprobs=5)
            return engine.generate(PROMPT, lora_task_id=task_id, sampling=sampling).top_logprobs[0]

    rounded, exact = logprobs(), logprobs(activations="exact")
    assert logprobs(tensor_parallel=2) == pytest.approx(rounded, abs=1e-4)
    assert rounded == pytest.approx(exact, abs=0.1)
    assert rounded != pytest.approx(exact, abs=1e-4)
