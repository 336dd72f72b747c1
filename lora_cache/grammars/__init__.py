"""Holds answers to a JSON schema, a choice, a regular expression or a grammar, with llguidance.

A plain engine runs without llguidance and cachetools. So `compiler` is imported at a model's first grammar, and the
modules that every engine loads import llguidance only inside the functions that need it.
"""
