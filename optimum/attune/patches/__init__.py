"""How a loaded model is rewired: one Patcher that applies and undoes, one module for each patch, and the report."""
