"""The activity worker, which runs activity tasks and reports them to the coordinators."""
