"""Tools that face pytorch/ao: its test suite, its releases and the pull request."""
