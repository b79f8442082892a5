"""The workflows and activities that the suites run on Perdure."""
