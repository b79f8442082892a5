"""Amazon SWF's API, as a stateless translation onto the coordinator and the store."""
