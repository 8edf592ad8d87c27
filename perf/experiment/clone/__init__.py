"""The gate on a planted clone. A package, since measuring processes would import a main module, and ours with it."""
