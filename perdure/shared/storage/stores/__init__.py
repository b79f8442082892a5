"""The implementations of `perdure.shared.store.Store`."""
