"""Task graphs: Nirmata Workflow's model, run by a built-in workflow on the ordinary decider."""
