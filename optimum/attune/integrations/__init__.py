"""What is known of other libraries, and of how they call a model."""
