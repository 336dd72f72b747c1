"""A source that is a prefix in a bucket of S3, of a server that speaks its protocol, or of Google Cloud Storage."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from lora_cache.adapter_sources.interface import CHUNK_BYTES, KNOWN_FILES, SILENCE_SECONDS, File, joined


class BucketSource:
    """Takes its credentials and its endpoint from the environment, as obstore does. It connects at its first use."""

    def __init__(self, scheme: str, bucket: str, prefix: str) -> None:
        from obstore.store import GCSStore, S3Store

        self._url, self._prefix = f"{scheme}://{joined(bucket, prefix)}", prefix
        self._store = (S3Store if scheme == "s3" else GCSStore)(
            bucket,
            # Plain HTTP is used only if the operator's own endpoint asks for it. A download's time is the caller's
            # to limit, and obstore's own retries would go on for three minutes.
            client_options={"allow_http": True, "read_timeout": f"{SILENCE_SECONDS}s", "timeout": "1day"},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=SILENCE_SECONDS / 2)},
        )

    def __str__(self) -> str:
        return self._url

    def look(self, prefix: str, name: str) -> dict[str, File]:
        # One listing describes all the files. It also tells a missing bucket from a missing adapter, as HEAD cannot.
        listing = self._store.list_with_delimiter(joined(self._prefix, prefix, name))
        return {
            file: File(each["size"], each["e_tag"] or str(modified), each["path"], modified.timestamp())
            for each in listing["objects"]
            for file, modified in [(each["path"].rpartition("/")[2], each["last_modified"])]
            if file in KNOWN_FILES
        }

    def download(self, file: File, target: Path) -> Iterator[None]:
        with target.open("wb") as copy:
            for chunk in self._store.get(file.address).stream(min_chunk_size=CHUNK_BYTES):
                if copy.tell() > file.size_bytes:
                    break
                copy.write(chunk)
                yield

    def walk(self, prefix: str) -> Iterator[str]:
        top = joined(self._prefix, prefix)
        for page in self._store.list(top or None, chunk_size=1000):
            yield from (each["path"][len(top) :].removeprefix("/") for each in page)
