"""A ``while_loop`` that supports reverse mode, by checkpointing."""
