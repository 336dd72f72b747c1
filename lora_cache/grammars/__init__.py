"""Holds answers to a JSON schema, a choice, a regular expression or a grammar, with llguidance."""
