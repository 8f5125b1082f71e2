"""The Result and its presentation. Nothing here computes a match."""
