"""Converts prompts to token ids, and token ids to text."""

import copy
import functools
import inspect
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import AutoTokenizer

from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Chat
from lora_cache.models.json_file import quoted, read_object
from lora_cache.models.sandbox import render_template
from lora_cache.models.text_settings import AddedToken, TextSettings
from lora_cache.validation import check_text

_ADAPTER_TOKENIZERS = 64  # This many are kept ready. Another is made when a request needs it.
_END_OF_MESSAGE = "END_OF_THE_CONTINUED_MESSAGE"
_JSON_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
# A byte-level vocabulary writes each unprintable byte as a character from U+0100 up, and the others as themselves.
_UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = dict(enumerate(_UNPRINTABLE_BYTES, 0x100))


class Tokenizer:
    """A base model's tokenizer, or an adapter's from `for_adapter`. It is safe to share between threads."""

    def __init__(self, folder: Path, chat_template: str = "") -> None:
        """`chat_template` takes the place of the one in the folder."""
        try:
            with _in_plain_utf8(folder) as readable:
                self._tokenizer = AutoTokenizer.from_pretrained(readable, trust_remote_code=False, mistral_format=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # The libraries raise every kind of error, even a bare Exception.
            files = [folder / name for name in _JSON_FILES if (folder / name).is_file()]
            for path in files:
                read_object(path)  # Unlike the libraries, this names a file that is not a JSON object.
            _refuse_bare_sentencepiece(folder)
            cause, names = " ".join(str(error).split()), ", ".join(path.name for path in files)
            advice = f" (check {names})" if names else ""
            raise InvalidArgumentError(f"cannot load the tokenizer in {folder}: {cause}{advice}") from error
        if self._backend.get_vocab_size(with_added_tokens=False) <= len(self._tokenizer.all_special_ids):
            raise InvalidArgumentError(f"cannot load the tokenizer in {folder}: there is no tokenizer.json")
        # A saved tokenizer may carry its training settings, which would silently truncate prompts.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.saved_template = default_template(self._tokenizer.chat_template)
        self._template, self._is_sandboxed = chat_template or self.saved_template, False
        named = self._tokenizer.chat_template
        self._tools_template = named.get("tool_use", "") if isinstance(named, Mapping) and not chat_template else ""
        self.changes: Hashable = ()  # It is equal for two tokenizers of a model if they have the same tokens.
        self.named_tokens: dict[str, Any] = dict(self._tokenizer.special_tokens_map)
        self.end_token_ids = frozenset({self._tokenizer.eos_token_id} - {None})
        self.plain_tokens: int = self._backend.get_vocab_size(with_added_tokens=False)
        self.splits_special_tokens: bool = self._backend.encode_special_tokens
        self.added_tokens = {
            key: AddedToken(key, *(getattr(token, name) for name in AddedToken._fields[1:]))
            for key, token in self._backend.get_added_tokens_decoder().items()
        }
        self.for_adapter = functools.lru_cache(_ADAPTER_TOKENIZERS)(self._for_adapter)

    def _for_adapter(self, text: TextSettings) -> "Tokenizer":
        """Returns an adapter's tokenizer. It shares this one's vocabulary, so it is small and quick to make."""
        own = copy.copy(self)
        own.end_token_ids = self.end_token_ids | {*text.end_token_ids}
        own.named_tokens = self.named_tokens | dict(text.named_tokens)
        if text.chat_template:
            own._template, own._tools_template, own._is_sandboxed = text.chat_template, "", True
        if text.added_tokens or text.removed_token_ids:
            own.changes = (text.added_tokens, text.removed_token_ids)
            kept = self.added_tokens.keys() - {*text.removed_token_ids}
            own.added_tokens = {key: self.added_tokens[key] for key in kept}
            own.added_tokens |= {token.id: token for token in text.added_tokens}
            own._backend = _with_added_tokens(self._backend, sorted(own.added_tokens.values()))
        return own

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    def template(self, *, with_tools: bool) -> str:
        """Returns the chat template. A base model may have one of its own for chats that have tools."""
        return (with_tools and self._tools_template) or self._template

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def plain_id(self, piece: str) -> int | None:
        """Returns the id of a token of the vocabulary itself, as opposed to an added one."""
        found: int | None = self._backend.model.token_to_id(piece)
        return found

    def id_of(self, piece: str) -> int | None:
        found: int | None = self._backend.token_to_id(piece)
        return found

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch method releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def spans(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, int]]:
        """Returns the start and the end, in characters of the text, of each token that `encode` gives."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.offsets)

    def encode_chat(self, chat: Chat, max_bytes: int) -> list[int]:
        """Tokenises a chat whose messages have been checked. An adapter's template may write at most `max_bytes`."""
        if not self._template:
            raise InvalidArgumentError(
                "this model has no chat template: send a prompt or token ids, or give the server --chat-template"
            )
        if chat.chat_template_kwargs:
            # These would be taken for arguments of the call, and one of them would even replace the template.
            reserved = {"messages", "self", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
            if refused := reserved & chat.chat_template_kwargs.keys():
                raise InvalidArgumentError(f"chat_template_kwargs may not set {min(refused)!r}")
        messages = [dict(message) for message in chat.messages]
        if chat.continue_final_message:
            messages[-1]["content"] += _END_OF_MESSAGE + " "
        variables = {**self.named_tokens, **chat.chat_template_kwargs, "add_generation_prompt": chat.opens_answer}
        render = functools.partial(self._render, self.template(with_tools=bool(chat.tools)), messages, max_bytes)
        text = check_text("the chat", render(variables | {"tools": list(chat.tools) or None}))
        if chat.tools and not _shows_tools(text, lambda: render(variables | {"tools": None})):
            whose = "adapter" if self._is_sandboxed else "model"
            raise InvalidArgumentError(
                f"the {whose}'s chat template drops tools, so the model would never see them: "
                "use a template that shows them, or ask for a JSON schema instead"
            )
        if chat.continue_final_message:
            text, found, rest = text.rpartition(_END_OF_MESSAGE)
            if not found:
                raise InvalidArgumentError("continue_final_message is set, but the template drops the final message")
            text = text if rest.startswith(" ") else text.rstrip()  # The template trims its messages.
        return self.encode(text, add_special_tokens=False)

    def _render(self, template: str, messages: list[dict[str, Any]], max_bytes: int, variables: dict[str, Any]) -> str:
        if self._is_sandboxed:
            return render_template(template, variables | {"messages": messages, "documents": None}, max_bytes)
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, chat_template=template, tokenize=False, **variables))
        except (TemplateError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise InvalidArgumentError(f"the model's chat template refused the messages: {error}") from error

    def piece(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it."""
        return str(self._backend.id_to_token(token_id) or "")

    def token_text(self, token_id: int) -> str:
        """Returns how a token reads in the middle of a text."""
        # The token is decoded after a copy of itself, because a decoder may drop the space at the start of a text.
        return self.decode_all([token_id] * 2)[len(self.decode_all([token_id])) :]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes in the middle of a text. They may be only part of a character."""
        if "\N{REPLACEMENT CHARACTER}" in self.decode_all([token_id]):
            piece = self.piece(token_id)
            if one_byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(one_byte[1])
            if max(latin := piece.translate(_STAND_INS)) <= "\xff":
                return latin.encode("latin-1")
        return self.token_text(token_id).encode()

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_all(self, token_ids: Sequence[int]) -> str:
        """Decodes the special tokens too."""
        return self.decode(token_ids, skip_special_tokens=False)


def _shows_tools(text: str, render_without: Callable[[], str]) -> bool:
    try:
        return text != render_without()
    except InvalidArgumentError:  # The template cannot do without them.
        return True


def default_template(saved: Any) -> str:
    """Returns the chat template that a tokenizer's config gives, either alone or among several named ones."""
    if isinstance(saved, list):
        saved = {each["name"]: each["template"] for each in saved}
    template = saved.get("default") if isinstance(saved, Mapping) else saved
    if not isinstance(template, str | None):
        raise InvalidArgumentError(f"chat_template must be text or a list of named templates, not {quoted(template)}")
    return template or ""


def _with_added_tokens(base: Any, added: list[AddedToken]) -> Any:
    own = tokenizers.Tokenizer(base.model)  # This refers to the vocabulary, and does not copy it.
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder", "encode_special_tokens"):
        setattr(own, part, getattr(base, part))
    fields: list[dict[str, Any]] = [dict(zip(token._fields[1:], token[1:], strict=True)) for token in added]
    own.add_tokens([tokenizers.AddedToken(**each) for each in fields])
    for token in added:
        if (found := own.token_to_id(token.content)) != token.id:
            raise InvalidArgumentError(
                f"the adapter's tokenizer gives {quoted(token.content)} the id {token.id}, but on the base model's "
                f"vocabulary it would have {found}: was the adapter trained on another model?"
            )
    return own


def _refuse_bare_sentencepiece(folder: Path) -> None:
    """Explains a folder that has only tokenizer.model, for which transformers would advise installing tiktoken."""
    if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
        raise InvalidArgumentError(
            f"cannot load the tokenizer in {folder}: it has tokenizer.model but no tokenizer.json. To write one, "
            "install transformers, sentencepiece and protobuf in another virtual environment, and run "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) there"
        ) from None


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
