"""Run models under torch. No other package imports it."""
