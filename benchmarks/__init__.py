"""Speed, robustness and precision, measured beside stock. Not in the wheel."""
