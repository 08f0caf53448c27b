"""How our steps are hung into torchao's own functions: `install()`, the slots and the hooks."""
