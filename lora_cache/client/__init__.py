"""The Python clients of a server. They import no torch."""
