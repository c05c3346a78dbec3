"""The commands of tools/dev."""
