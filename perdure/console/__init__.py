"""The web console and the HTTP API that it uses. Needs the `web` extra."""
