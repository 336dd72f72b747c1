"""OpenAI's client puts a streamed chat together on the assumption that its choices open empty, and in order."""

import asyncio

import openai
import pytest
from pydantic import BaseModel

from server.http.openai.answers import Answer
from tests.server.http.test_openai import CHAT
from tests.support.tiny import EOS

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


class Place(BaseModel):
    city: str


def streamed(api, **options):
    with api.chat.completions.stream(model="tuned", messages=CHAT, **options) as events:
        return events.get_final_completion()


def test_an_answer_that_is_cut_at_its_first_token_is_reported_as_cut(api):
    with pytest.raises(openai.LengthFinishReasonError):
        streamed(api, response_format=Place, max_tokens=1)


@pytest.mark.parametrize("late_choice", [None, 0, 1])
def test_the_choices_that_the_client_puts_together_equal_the_whole_reply(api, monkeypatch, late_choice):
    stream_choice = Answer._stream_choice

    async def read_late(self, choice, *others):
        await asyncio.sleep(0.3 * (choice.index == late_choice))
        await stream_choice(self, choice, *others)

    monkeypatch.setattr(Answer, "_stream_choice", read_late)
    options = {"n": 3, "seed": 1, "logprobs": True, "logit_bias": {EOS: 100}, "extra_body": {"min_tokens": 4}}
    whole = api.chat.completions.create(model="tuned", messages=CHAT, **options)

    def summary(reply):
        return [
            (choice.index, choice.message.content, [entry.token for entry in choice.logprobs.content])
            for choice in reply.choices
        ]

    assert summary(streamed(api, **options)) == summary(whole)
