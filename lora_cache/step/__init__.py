"""The contract between the scheduler and an executor: what a step computes, and what it gives back."""
