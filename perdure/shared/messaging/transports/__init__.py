"""The network implementations of `perdure.shared.transport.Transport`."""
