"""Detection of workflow code that is nondeterministic or does not yield."""
