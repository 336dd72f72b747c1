"""The places where adapters live, which `--adapter-source` names: folders, buckets and the hub. They are only read."""
