"""Special kinds of answer and of ending, which a `Job` hands its outputs to."""
