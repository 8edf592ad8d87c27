"""What RWKV-6 and GSA share as transformers models: inputs, state, heads, generation and strict loading."""
