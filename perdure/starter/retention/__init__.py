"""Archives and deletes closed runs."""
