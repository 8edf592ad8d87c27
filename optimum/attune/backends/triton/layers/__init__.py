"""The small parts of a transformer layer: norm, rotary embedding and gated activation."""
