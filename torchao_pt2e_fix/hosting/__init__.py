"""How our steps are hung into torchao's own functions: `install()`, and the table of slots."""
