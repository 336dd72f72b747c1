"""The commands. They import the engine and the clients only when they run, so that `--help` answers at once."""
