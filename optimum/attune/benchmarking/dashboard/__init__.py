"""A folder of benchmark results as one HTML page that works offline."""
