"""The parts of the `dsv` command that a recipe's run needs in Python."""
