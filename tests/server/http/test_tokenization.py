"""/tokenize and /detokenize, compared with transformers."""

import json
import shutil

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from tests.server.http.clients import web_client
from tests.support.serving import serving
from tests.support.tiny import BOS, VOCABULARY

TEXT = "Héllo 🙂</s>"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def with_bos(long_model, tmp_path_factory):
    """A copy of `long_model` whose tokenizer puts BOS before a text."""
    folder = shutil.copytree(long_model, tmp_path_factory.mktemp("with-bos") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def web(long_model, with_bos, adapter_folders):
    """A client of a server of both models. The adapter "tuned", task 7, belongs to the second."""
    with serving([long_model, with_bos], max_model_len=64, kernels="reference") as server, web_client(server) as web:
        server.client.upload_adapter(adapter_folders[0], lora_task_id=7, name="tuned", model=str(with_bos))
        yield web


def test_model_chooses_the_tokenizer(web, long_model, with_bos):
    first, second = (AutoTokenizer.from_pretrained(folder).encode(TEXT) for folder in (long_model, with_bos))
    assert second == [BOS, *first]
    for model, tokens in (
        (None, first),
        (str(long_model), first),
        (str(with_bos), second),
        ("tuned", second),
        ("7", second),
    ):
        reply = web.post("/tokenize", json={"model": model, "prompt": TEXT}).json()
        assert reply == {"count": len(tokens), "max_model_len": 64, "tokens": tokens, "token_strs": None}
    assert (
        web.post("/tokenize", json={"model": "7", "prompt": TEXT, "add_special_tokens": False}).json()["tokens"]
        == first
    )
    assert web.post("/detokenize", json={"model": "tuned", "tokens": second}).json() == {"prompt": "<s>" + TEXT}


def test_a_chat_has_the_tokens_that_a_chat_completion_reads(web, with_bos):
    oracle, request = AutoTokenizer.from_pretrained(with_bos), {"model": "tuned", "messages": CHAT}
    expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    reply = web.post("/tokenize", json=request | {"return_token_strs": True, "add_generation_prompt": True}).json()
    assert (reply["tokens"], reply["token_strs"]) == (expected, oracle.convert_ids_to_tokens(expected))
    answer = web.post("/v1/chat/completions", json=request | {"max_tokens": 1, "return_token_ids": True}).json()
    assert answer["choices"][0]["prompt_token_ids"] == expected


@pytest.mark.parametrize("text", ["", "longer than the model " * 1000], ids=["empty", "long"])
def test_a_text_need_not_be_a_valid_prompt(web, text):
    tokens = web.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert len(tokens) == len(text)
    assert web.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", [], 400, None),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": [1]}, 400, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, 400, "prompt"),
        ("/tokenize", {"prompt": "é" * (2**19 + 1)}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, None),
        ("/tokenize", {"prompt": "a", "model": "8"}, 404, None),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"messages": CHAT * 33}, 400, "messages"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a" * 2**20}]}, 400, "messages"),
        ("/tokenize", {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/tokenize", {"messages": CHAT, "add_special_tokens": True}, 400, "add_special_tokens"),
        ("/detokenize", {}, 400, "tokens"),
        ("/detokenize", {"tokens": [VOCABULARY]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": ["1"]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, 400, "tokens"),
        ("/detokenize", {"tokens": [1], "skip_special_tokens": True}, 400, "skip_special_tokens"),
        ("/detokenize", {"tokens": [1], "model": ""}, 404, None),
    ],
)
def test_refusals(web, path, body, status, param):
    response = web.post(path, content=json.dumps(body))
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
