"""Settings, and parsers for their values."""
