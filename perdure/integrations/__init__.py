"""Optional integrations. Each module imports its library, which Perdure does not depend on."""
