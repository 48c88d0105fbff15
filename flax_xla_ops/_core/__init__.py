"""Machinery that every op shares: primitives, their lowering, and argument checks."""
