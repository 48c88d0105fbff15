"""Splitting a call's arguments into arrays and static values."""
