"""A stop string may contain special tokens, although an answer's text leaves them out."""

import pytest

from lora_cache import FinishReason, Sampling
from lora_cache.engine import handle_of
from lora_cache.engine.outputs.stops import Stops, special_tokens_in
from tests.support.tiny import BOS, EOS, PAD


@pytest.mark.parametrize(("token_id", "stop"), [(BOS, "<s>"), (PAD, "<pad>"), (EOS, "</s>")])
def test_a_special_token_stops_the_answer(client, token_id, stop):
    def generate(stop):
        sampling = Sampling(max_tokens=4, ignore_eos=True, logit_bias={token_id: 100}, stop=stop)
        answer = client.generate("Hi", sampling=sampling)
        return answer.finish_reason, answer.text, len(answer.token_ids)

    assert generate(stop) == (FinishReason.STOP, "", 1)
    assert generate(stop * 3) == (FinishReason.STOP, "", 3)
    assert generate([stop + "x", "s"]) == (FinishReason.LENGTH, "", 4)


@pytest.mark.parametrize(
    ("stops", "generated", "text", "stopped"),
    [
        (["<s>"], ["ab<s>cd"], "ab", True),
        (["<s>"], ["ab<", "s>cd"], "ab", True),  # The model spells the token out, in ordinary ones.
        (["b<s>c"], ["ab<s>cd"], "a", True),
        (["b<s>c"], ["ab<s>d<s>c"], "abdc", False),
        (["b<s>c"], ["ab<s>"], "ab", False),
        (["<pad><s>", "<s><s>"], ["a<s><pad>b<pad><s>c"], "ab", True),
        (["bc"], ["ab<s>cd"], "a", True),
    ],
)
def test_special_tokens_anywhere_in_a_stop(server, stops, generated, text, stopped):
    tokenizer = handle_of(server.engine).models[0].tokenizer
    matcher, released = Stops(stops, special_tokens_in(stops, tokenizer)), ""
    for token_id in (each for part in generated for each in tokenizer.encode(part)):
        if not matcher.stopped:
            released += matcher.push(token_id, tokenizer.decode([token_id]), may_stop=True)
    assert (released + matcher.flush(), matcher.stopped) == (text, stopped)
