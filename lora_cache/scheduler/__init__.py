"""Which requests run in each step. It is pure: time, sampled tokens and the ends of copies are passed in."""
