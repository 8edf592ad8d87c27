"""What is particular to one architecture, and the Auto loaders."""
