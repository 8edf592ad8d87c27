"""How a loaded model is rewired: one walker, a table of small reversible patches, and the report."""
