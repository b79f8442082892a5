"""Access to stored runs, and to object storage for blobs and archives."""
