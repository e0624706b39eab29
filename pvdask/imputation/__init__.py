"""What the gaps of a table hold."""
