"""Data movement that convolutions and pools share."""
