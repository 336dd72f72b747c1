"""Compares the tokenizer that was saved with an adapter to the base model's, and keeps only what differs."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lora_cache.adapters import text_files as names
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint, eos_token_ids
from lora_cache.models.json_file import decode_text, parse_object, quoted
from lora_cache.models.sandbox import check_template
from lora_cache.models.text_settings import AddedToken, TextSettings
from lora_cache.models.tokenizer import Tokenizer, default_template

MAX_TEMPLATE_BYTES, MAX_SETTINGS_BYTES = 256 << 10, 1 << 20
_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ADVICE = (
    "Only its chat template, end tokens and added tokens may differ. Serve a base model that has this tokenizer, or "
    "remove {} from the adapter if it was trained with the base model's"
)


def with_text(description: AdapterDescription, text: TextSettings | None) -> AdapterDescription:
    """Adds text settings to an adapter's description. Without any, its digest stays that of its weights."""
    if text is None:
        return description
    digest = hashlib.sha256((description.digest + text.to_json()).encode()).hexdigest()
    return replace(description, text=text, digest=digest)


class TextReader:
    """Reads the text files of one base model's adapters."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._base = checkpoint, tokenizer

    def describe(self, description: AdapterDescription, files: Mapping[str, bytes]) -> AdapterDescription:
        """Adds an upload's text settings to its description, or raises if they cannot be served."""
        if not files:
            return description
        try:
            abridged = {name: names.abridge(name, data) for name, data in files.items()}
            text = self._read(abridged, is_classifier=bool(description.labels))
            if text == TextSettings():
                return description
            self._check(text)
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            if isinstance(error, InvalidArgumentError):
                raise
            raise InvalidArgumentError(
                f"one of the adapter's text files ({', '.join(files)}) is malformed: {error!r:.200}"
            ) from None
        size = description.vocab_size or self._checkpoint.spec.vocab_size
        if beyond := [token.content for token in text.added_tokens if token.id >= size]:
            warning = f"the tokens {quoted(beyond)} were added without resizing the model, so no prompt may hold them"
            description = replace(description, warnings=(*description.warnings, warning))
        return with_text(description, TextSettings.from_json(text.to_json()))

    def _read(self, files: Mapping[str, bytes], *, is_classifier: bool) -> TextSettings:
        def parsed(name: str) -> dict[str, Any]:
            return parse_object(files[name], f"the adapter's {name}") if name in files else {}

        if names.STORED_SETTINGS in files:
            if len(files) > 1:
                raise InvalidArgumentError(
                    f"the adapter has {names.STORED_SETTINGS} and other text files: keep one kind"
                )
            return TextSettings.from_json(json.dumps(parsed(names.STORED_SETTINGS)))
        base, tokenizer, config = self._base, parsed(names.TOKENIZER), parsed(names.TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in config:  # Otherwise transformers does not read this older file.
            config |= parsed(names.SPECIAL_TOKENS)
        self._check_same_vocabulary(files, tokenizer, config)

        if names.TEMPLATE in files:
            template = decode_text(files[names.TEMPLATE], f"the adapter's {names.TEMPLATE}")
            if not template.strip():
                raise InvalidArgumentError(
                    f"the adapter's {names.TEMPLATE} is empty: remove it to use the base model's"
                )
        else:
            template = default_template((parsed(names.TEMPLATE_JSON) or config).get("chat_template"))
        own_template = "" if template == base.saved_template else template

        named = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
        tokens = self._added_tokens(tokenizer, config, parsed(names.ADDED_TOKENS), named)
        end_ids = set(eos_token_ids(parsed(names.GENERATION_CONFIG), f"the adapter's {names.GENERATION_CONFIG}"))
        end_ids |= {token.id for token in tokens.values() if token.content == named.get("eos_token")}
        # Trainers set a padding token, which matters only to a classifier, or to a template that mentions it.
        mentioned = f"bos_token eos_token {'pad_token' * is_classifier} {template or base.saved_template}"
        return TextSettings(
            chat_template=own_template,
            end_token_ids=tuple(sorted(end_ids - self._checkpoint.eos_token_ids - base.end_token_ids)),
            added_tokens=tuple(token for token in sorted(tokens.values()) if token != base.added_tokens.get(token.id)),
            removed_token_ids=tuple(sorted(base.added_tokens.keys() - tokens.keys())),
            named_tokens=tuple(
                (name, content)
                for name, content in named.items()
                if name in mentioned and content != base.named_tokens.get(name)
            ),
        )

    def _added_tokens(
        self, tokenizer: dict[str, Any], config: dict[str, Any], listed: dict[str, int], named: dict[str, str]
    ) -> dict[int, AddedToken]:
        """Returns all the added tokens that the adapter's tokenizer has once it is loaded, by id."""
        tokens = dict(self._base.added_tokens)
        # Transformers may change the base model's tokens as it loads them, and would change the adapter's alike.
        in_base_file = {token.id: token for token in map(_added_token, self._base_forms[-1]["added_tokens"])}
        saved = {token.id: token for token in map(_added_token, tokenizer.get("added_tokens", ()))}
        if tokenizer:
            tokens = {key: token for key, token in tokens.items() if key in saved or key not in in_base_file}
        for key, fields in config.get("added_tokens_decoder", {}).items():
            saved[int(key)] = _added_token(fields | {"id": int(key)})
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
        special = [*named.values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
        for content, key in listed.items():
            if key not in saved and (key not in tokens or tokens[key].content != content):
                saved[key] = _added_token({"id": key, "content": content, "special": content in special})
        tokens |= {key: token for key, token in saved.items() if token != in_base_file.get(key)}

        known = {token.content for token in tokens.values()}
        next_id = max(self._base.plain_tokens, max(tokens, default=0) + 1)
        for content in dict.fromkeys(special):  # Naming a token as special adds it, if nothing else has.
            if content not in known:
                if (found := self._base.plain_id(content)) is None:
                    found, next_id = next_id, next_id + 1
                tokens[found] = _added_token({"id": found, "content": content, "special": True})
        return tokens

    def _check_same_vocabulary(
        self, files: Mapping[str, bytes], tokenizer: dict[str, Any], config: dict[str, Any]
    ) -> None:
        def refuse(what: str, file: str) -> InvalidArgumentError:
            return InvalidArgumentError(
                f"the adapter's tokenizer differs from the base model's in its {what}. {_ADVICE.format(file)}"
            )

        if config.get("split_special_tokens") and not self._base.splits_special_tokens:
            raise refuse("split_special_tokens", f"that field of {names.TOKENIZER_CONFIG}")
        if tokenizer:
            if all(tokenizer["model"] != form["model"] for form in self._base_forms):
                raise refuse("vocabulary or merges", names.TOKENIZER)
            for part in _PIPELINE:
                if all(_effect(part, tokenizer) != _effect(part, form) for form in self._base_forms):
                    raise refuse(part, names.TOKENIZER)
            return
        for name in files.keys() & names.VOCABULARY_FILES:
            if files[name] != self._base_file(name):
                raise refuse(f"{name}, or the base model has no such file to compare", name)

    def _check(self, text: TextSettings) -> None:
        if len(text.chat_template.encode()) > MAX_TEMPLATE_BYTES:
            raise InvalidArgumentError(f"the adapter's chat template has more than {MAX_TEMPLATE_BYTES:,} bytes")
        if len(text.to_json()) > MAX_SETTINGS_BYTES:
            raise InvalidArgumentError(f"the adapter's text settings take more than {MAX_SETTINGS_BYTES:,} bytes")
        ids = (*text.end_token_ids, *text.removed_token_ids, *(token.id for token in text.added_tokens))
        if not all(type(each) is int and 0 <= each < 2**31 for each in ids):
            raise ValueError("a token id is not a whole number")
        self._base.for_adapter(text)
        if text.chat_template:
            check_template(text.chat_template, "the adapter's chat template")

    @functools.cached_property
    def _base_forms(self) -> list[dict[str, Any]]:
        """The base model's tokenizer.json as transformers would save it, and then as it is on disk."""
        forms = (names.abridge_tokenizer(self._base.to_json().encode()), self._base_file(names.TOKENIZER))
        return [json.loads(form) for form in forms if form]

    def _base_file(self, name: str) -> bytes:
        path = Path(self._checkpoint.folder, name)
        return names.abridge(name, path.read_bytes()) if path.is_file() else b""


def _content(token: Any) -> str:
    if not isinstance(content := token["content"] if isinstance(token, dict) else token, str) or not content:
        raise ValueError(f"{quoted(token)} is not a token")
    return content


def _added_token(fields: dict[str, Any]) -> AddedToken:
    special = bool(fields.get("special"))
    flags = (bool(fields.get(name)) for name in ("single_word", "lstrip", "rstrip"))
    return AddedToken._make(
        (fields["id"], _content(fields), special, *flags, bool(fields.get("normalized", not special)))
    )


def _effect(part: str, tokenizer: dict[str, Any]) -> Any:
    """Returns what decides the output of one part of a tokenizer, however the release that saved it spelled that."""
    step = tokenizer.get(part)
    if part == "post_processor":
        return [piece for piece in _frame(step) if piece is not None], [*_frame(step), None].index(None)
    return "ByteLevel" if part == "decoder" and step and step["type"] == "ByteLevel" else _without_defaults(step)


def _frame(processor: dict[str, Any] | None) -> list[Any]:
    """Returns the tokens that a post-processor puts around a text, with None in the text's place."""
    if processor is None or processor["type"] == "ByteLevel":
        return []
    if processor["type"] == "Sequence":
        return [piece for each in processor["processors"] for piece in _frame(each)]
    if processor["type"] != "TemplateProcessing":
        return [processor]
    return [piece["SpecialToken"]["id"] if "SpecialToken" in piece else None for piece in processor["single"]]


def _without_defaults(step: Any) -> Any:
    if isinstance(step, list):
        return [*map(_without_defaults, step)]
    if not isinstance(step, dict):
        return step
    ignored = {"trim_offsets", *(name for name in ("use_regex", "split") if step.get(name) is True)}
    return {name: _without_defaults(value) for name, value in step.items() if name not in ignored}
