"""A source that is an organisation or a user on the Hugging Face Hub. Each repository is a folder of it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lora_cache.adapter_sources.interface import KNOWN_FILES, SILENCE_SECONDS, File, joined

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

HUB_PART = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)  # the hub's rule for either name


class HubSource:
    """Reads each repository's main branch, with the token that the hub's client finds. It uses no cache on disk."""

    def __init__(self, organisation: str, prefix: str) -> None:
        self._organisation, self._prefix = organisation, prefix

    def __str__(self) -> str:
        return f"hf://{joined(self._organisation, self._prefix)}"

    def look(self, prefix: str, name: str) -> dict[str, File]:
        repository, _, folder = joined(self._prefix, prefix, name).partition("/")
        if (found := self._describe(repository)) is None:
            return {}
        return {
            file: File(each.size or 0, str(each.blob_id), f"{found.id}/{found.sha}/{each.rfilename}")
            for each in found.siblings or ()
            for parent, _, file in [each.rfilename.rpartition("/")]
            if parent == folder and file in KNOWN_FILES
        }

    def download(self, file: File, target: Path) -> Iterator[None]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        organisation, repository, commit, path = file.address.split("/", 3)
        url, headers = hf_hub_url(f"{organisation}/{repository}", path, revision=commit), build_hf_headers()
        request = get_session().stream("GET", url, headers=headers, timeout=SILENCE_SECONDS, follow_redirects=True)
        with request as response, target.open("wb") as copy:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                copy.write(chunk)
                yield

    def walk(self, prefix: str) -> Iterator[str]:
        from huggingface_hub import HfApi

        top = joined(self._prefix, prefix)
        if top:
            repositories = filter(None, [self._describe(top.partition("/")[0])])
        else:
            repositories = filter(None, HfApi().list_models(author=self._organisation, expand=["siblings"]))
        for repository in repositories:
            paths = (f"{repository.id.partition('/')[2]}/{each.rfilename}" for each in repository.siblings or ())
            yield from (path[len(top) :].removeprefix("/") for path in paths if not top or path.startswith(f"{top}/"))

    def _describe(self, repository: str) -> "ModelInfo | None":
        from huggingface_hub import HfApi
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        if not HUB_PART.fullmatch(repository):
            return None
        try:
            found = HfApi().model_info(
                f"{self._organisation}/{repository}", files_metadata=True, timeout=SILENCE_SECONDS
            )
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            return None
        # The hub ignores case, and it redirects to a repository that has been renamed or given away.
        organisation, _, name = found.id.partition("/")
        return found if (organisation.lower(), name) == (self._organisation.lower(), repository) else None
