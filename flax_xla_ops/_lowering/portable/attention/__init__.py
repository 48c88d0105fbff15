"""Blockwise attention, which never holds all the scores of a long sequence."""
