"""Converts prompts to token ids, and token ids to text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from jinja2 import TemplateError
from transformers import AutoTokenizer

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import read_object

_JSON_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")


class Tokenizer:
    """The model's own tokenizer, safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        try:
            with _in_plain_utf8(folder) as readable:
                self._tokenizer = AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # The libraries raise every kind of error, even a bare Exception.
            files = [folder / name for name in _JSON_FILES if (folder / name).is_file()]
            for path in files:
                read_object(path)  # Unlike the libraries, this names a file that is not a JSON object.
            cause, names = " ".join(str(error).split()), ", ".join(path.name for path in files)
            advice = f" (check {names})" if names else ""
            raise InvalidArgumentError(f"cannot load the tokenizer in {folder}: {cause}{advice}") from error
        if self._backend.get_vocab_size(with_added_tokens=False) <= len(self._tokenizer.all_special_ids):
            raise InvalidArgumentError(f"cannot load the tokenizer in {folder}: there is no tokenizer.json")
        # A saved tokenizer may carry its training settings, which would silently truncate prompts.
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch method releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and the end, in characters of the text, of each token that `encode` gives."""
        (encoding,) = self._backend.encode_batch([text])
        return list(encoding.offsets)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidArgumentError("this model has no chat template: send a prompt or token ids")
        try:
            conversation = [dict(message) for message in messages]
            text = self._tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
        except (TemplateError, ValueError, TypeError) as error:
            raise InvalidArgumentError(f"the model's chat template refused the messages: {error}") from error
        return self.encode(str(text), add_special_tokens=False)

    def piece(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it."""
        return str(self._backend.id_to_token(token_id) or "")

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """Gives the folder, or a copy whose text files are plain UTF-8.

    Transformers fails on a byte-order mark, which an editor on Windows may have added.
    """
    encodings = {}
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja") and path.is_file():
            with path.open("rb") as file:
                encodings[path] = json.detect_encoding(file.read(4))
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with TemporaryDirectory() as copies:
        for path in folder.iterdir():
            if path in encodings:
                Path(copies, path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                Path(copies, path.name).symlink_to(path.resolve())
        yield Path(copies)
