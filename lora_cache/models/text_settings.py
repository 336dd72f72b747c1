"""The ways in which an adapter's tokenizer differs from its base model's."""

import functools
import json
from dataclasses import dataclass
from typing import NamedTuple


class AddedToken(NamedTuple):
    """A token that is found in a text before the rest is split. The fields are those of tokenizer.json."""

    id: int
    content: str
    special: bool
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool


@dataclass(frozen=True)
class TextSettings:
    """An adapter's own text settings. Whatever equals the base model's is left out."""

    chat_template: str = ""
    end_token_ids: tuple[int, ...] = ()  # These end an answer as well as the base model's.
    added_tokens: tuple[AddedToken, ...] = ()  # Each is new, or replaces the base model's token of the same id.
    removed_token_ids: tuple[int, ...] = ()  # These are added tokens of the base model that the adapter lacks.
    named_tokens: tuple[tuple[str, str], ...] = ()  # A template reads these as variables, such as `eos_token`.

    def to_json(self) -> str:
        """Returns the form that the store keeps and the digest covers, which must therefore never change."""
        return json.dumps({name: value for name, value in vars(self).items() if value}, sort_keys=True)

    @staticmethod
    @functools.lru_cache(256)
    def from_json(text: str) -> "TextSettings":
        """Reads what `to_json` wrote. Adapters with the same settings usually get the same object."""
        values = json.loads(text)
        return TextSettings(
            values.get("chat_template", ""),
            tuple(values.get("end_token_ids", ())),
            tuple(AddedToken(*token) for token in values.get("added_tokens", ())),
            tuple(values.get("removed_token_ids", ())),
            tuple((name, content) for name, content in values.get("named_tokens", ())),
        )
