"""The code that all roles share: the protocol, payloads, settings, storage and messaging."""
