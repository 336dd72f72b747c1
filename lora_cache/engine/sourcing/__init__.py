"""Finds adapters in the places that `--adapter-source` names, fetches them, and notices when they change."""
