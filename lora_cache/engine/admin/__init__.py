"""Uploads, deletes and pins, reads from the store, and following other replicas."""
