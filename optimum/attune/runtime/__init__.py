"""What one call knows and keeps: the batch, caches and recorded graphs."""
