"""Why a backward pass fails."""
