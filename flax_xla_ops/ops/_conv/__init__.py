"""Convolutions, with lax's signatures and derivative rules."""
