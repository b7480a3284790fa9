"""Each of Paddle's quirks, handled once. No other Python here uses a private name of Paddle's."""
