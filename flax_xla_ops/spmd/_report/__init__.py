"""Reports the communication and memory use of a compiled function."""
