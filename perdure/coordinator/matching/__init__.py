"""Assignment of queued tasks to deciders and workers."""
