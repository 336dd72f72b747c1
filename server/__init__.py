"""The network fronts and the command line. A front translates one protocol into calls on the engine."""
