"""The checks of the conformance suite, one topic a file."""
