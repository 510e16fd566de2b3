"""Calibration, rounding, lowering and the fast engine."""
