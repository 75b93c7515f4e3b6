"""One checkpoint for any framework, mesh and process count."""
