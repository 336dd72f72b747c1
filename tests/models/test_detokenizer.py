import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from lora_cache.models.detokenizer import Detokenizer, StopStrings


def byte_level():
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa", "©Ã"]  # the last ends one é and starts the next
    merges = [("a", "b"), ("Ġ", "a"), ("©", "Ã")]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def sentencepiece():
    """As Llama 2's: a space belongs to the next word and is dropped at the start; rare characters are byte tokens."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(
        models.BPE({name: index for index, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


TOKENIZERS = {"byte_level": byte_level(), "sentencepiece": sentencepiece()}
TEXTS = st.lists(st.sampled_from(["a", "b", " ", "é", "語", "🙂", "\n", "<s>"]), max_size=12).map("".join)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(prompt=TEXTS, answer=TEXTS)
def test_pieces_are_whole_characters_and_add_up_to_the_answer(name, prompt, answer):
    tokenizer = TOKENIZERS[name]
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode(f"b{prompt}").ids)
    pieces = [detokenizer.push(token) for token in tokenizer.encode(answer).ids]
    assert "".join(pieces) == answer.replace("<s>", "")
    assert detokenizer.flush() == ""


@given(tokens=st.lists(st.integers(0, 259), max_size=20))
def test_any_bytes_give_what_decoding_them_at_once_gives(tokens):
    tokenizer = TOKENIZERS["byte_level"]
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode("a").ids)
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)


@given(runs=st.lists(st.tuples(st.lists(st.integers(0, 259), max_size=3), st.integers(1, 50)), max_size=5), text=TEXTS)
def test_long_runs_of_any_bytes_give_what_decoding_them_at_once_gives(runs, text):
    tokenizer = TOKENIZERS["byte_level"]
    tokens = [token for run, count in runs for token in run * count + tokenizer.encode(text).ids]
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode("a").ids)
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("filler", ["stray", "special"])
def test_a_run_of_stray_bytes_is_not_decoded_again_and_again(name, filler):
    def decode(token_ids):
        assert len(token_ids) < 64
        return tokenizer.decode(token_ids)

    tokenizer = TOKENIZERS[name]
    stray, special = tokenizer.encode("語").ids[-1], tokenizer.token_to_id("<s>")
    for length in range(200, 240):
        tokens = [stray, *[stray if filler == "stray" else special] * length, *tokenizer.encode("語🙂 a語").ids]
        detokenizer = Detokenizer(decode, tokenizer.encode("a").ids)
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)


def test_overlapping_stop_strings_cost_two_look_ups_for_a_character(monkeypatch):
    look_ups, look_up = [], StopStrings._starts_a_stop
    monkeypatch.setattr(StopStrings, "_starts_a_stop", lambda *both: look_ups.append(1) or look_up(*both))
    cutter = StopStrings([stop for n in range(992, 1024) for stop in ("a" * n + "b", "a" + "b" * n)])
    text = "".join(cutter.push(each, may_stop=True) for each in "a" * 5000 + "b")
    assert (text, cutter.stopped) == ("a" * (5000 - 1023), True)
    assert len(look_ups) <= 2 * 5000


@given(pieces=st.lists(st.text("abc", max_size=3)), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_nothing_of_a_stop_string_is_given_and_nothing_else_is_lost(pieces, stops):
    cutter, seen, given_out = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        given_out += cutter.push(piece, may_stop=True)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert cutter.stopped
            assert given_out + cutter.flush() == seen[: min(starts)]
            return
        held = seen.removeprefix(given_out)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert not cutter.stopped
    assert given_out + cutter.flush() == seen


def test_a_stop_string_that_came_too_soon_does_not_stop_later():
    cutter = StopStrings(["aba"])
    text = cutter.push("aba", may_stop=False) + cutter.push("c", may_stop=True)
    assert (text, cutter.stopped) == ("abac", False)
