"""The private names of torch and torchao, and the differences between their releases."""
