"""A workflow's state in memory, its cache, and the staging of its changes for a commit.

Only this package assigns to stored fields, and each operation records what it changed.
"""
