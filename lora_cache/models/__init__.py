"""Base models: a short file for each family, their checkpoints and their tokenizers. There are no kernels here."""
