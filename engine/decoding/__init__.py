"""The decode loop and its scheduler."""
