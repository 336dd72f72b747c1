"""The formats of quantised weights, and the one form in which they are all held in memory."""
