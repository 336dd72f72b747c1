"""The names of a text model's tensors inside a model that also has a vision tower, which is never loaded."""

import re

FAMILIES = ("gemma3", "mistral3")


def name_in_text_model(name: str) -> str | None:
    """Returns the text model's name for a tensor that is saved in the old or the new layout.

    Returns None for a tensor that only images pass through.
    """
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
        return None
    return re.sub(r"^(model\.)language_model\.|^language_model\.", r"\1", name)


def names_with_vision(path: str) -> tuple[str, ...]:
    """Returns the names that `name_in_text_model` turns into this one."""
    return path, f"language_model.{path}", re.sub(r"^model\.", "model.language_model.", path)
