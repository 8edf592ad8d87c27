"""How often the gate is right: `python -m perf.experiment`. `result.json` holds every trial of the recorded run."""
