"""The records that roles store and exchange: events, decisions, requests, messages and state."""
