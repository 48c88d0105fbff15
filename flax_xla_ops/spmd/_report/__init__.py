"""``report``: a compiled step's traffic and memory."""
