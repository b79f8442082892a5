"""A client's access to stored runs, in the store and in the archive."""
