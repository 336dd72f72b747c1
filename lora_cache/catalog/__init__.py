"""Which adapters exist, under which names, and in which tiers. It is pure: it has no threads, files or clock."""
