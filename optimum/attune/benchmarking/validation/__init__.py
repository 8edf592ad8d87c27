"""Validates the installed package on a device, with no clone and no download, into one file."""

# This imports nothing: the dashboard reads the file without torch.
