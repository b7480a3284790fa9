"""What a RotaryEmbedding is made of.

Its `settings` give a spectrum (`scaling`), which `frequencies` brings to the device, for the `ops`
to use. `migration` opens the layers that earlier releases stored.
"""
