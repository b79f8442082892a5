"""The task graph model, which the built-in graph workflow and the client both read."""
