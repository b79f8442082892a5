"""The functions that workflow code calls. `perdure.workflow` exports them."""
