"""`Engine`, the loop that runs its steps, and the requests under way."""
