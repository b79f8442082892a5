"""Read-only access to runs, histories and the cluster's status."""
