"""The schedule model, which the built-in schedule workflow and the client both read."""
