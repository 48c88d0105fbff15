"""A ``while_loop`` with reverse mode."""
