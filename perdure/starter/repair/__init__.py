"""Plans retries and forks."""
