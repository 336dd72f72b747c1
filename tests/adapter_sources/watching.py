"""Counts and holds up the calls that an engine makes to its folders."""

import threading
from collections import Counter

from lora_cache.adapter_sources.folder import FolderSource


class Watch:
    def __init__(self, monkeypatch):
        self.looks, self.downloads, self.walks = Counter(), Counter(), 0
        self.stuck, self.go_on = set(), threading.Event()  # The downloads from these folders wait for the event.
        look, download, walk = FolderSource.look, FolderSource.download, FolderSource.walk

        def counted_look(source, prefix, name):
            self.looks[name] += 1
            return look(source, prefix, name)

        def counted_download(source, file, target):
            if target.name.endswith(".safetensors"):
                self.downloads[folder := file.address.split("/")[-2]] += 1
                if folder in self.stuck:
                    self.go_on.wait(60)
            return download(source, file, target)

        def counted_walk(source, prefix):
            self.walks += 1
            return walk(source, prefix)

        for name, method in (("look", counted_look), ("download", counted_download), ("walk", counted_walk)):
            monkeypatch.setattr(FolderSource, name, method)
