"""The Result and its presentation. Nothing here computes a match."""

# Where the `Analysis` of each family of evidence is, as "module:Class". The catalog fills it in.
ANALYSES: dict[str, str] = {}
