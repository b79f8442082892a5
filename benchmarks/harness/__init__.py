"""Code common to the suites: load generation, private servers, resource usage and reports."""
