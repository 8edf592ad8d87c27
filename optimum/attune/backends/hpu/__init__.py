"""Intel Gaudi. Written against the bridge's API and checked in simulation; it has not run on a card."""

# This imports nothing: `devices` needs `bridge`, and the backend needs `devices`.
