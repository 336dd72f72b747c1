import pytest

from lora_cache.models.checkpoint import Checkpoint
from tests.support.tiny import make_adapter, make_model


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """A Llama with biases and a tied head."""
    return make_model(tmp_path_factory.mktemp("base"), attention_bias=True, tie_word_embeddings=True)


@pytest.fixture(scope="package")
def checkpoint(base):
    return Checkpoint(str(base))


@pytest.fixture(scope="package")
def plain(base, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("plain"), base)


@pytest.fixture(scope="package")
def dora(base, tmp_path_factory):
    """On the embedding and the head too, so that PEFT also saves their base weights."""
    targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
    return make_adapter(tmp_path_factory.mktemp("dora"), base, use_dora=True, target_modules=targets)
